"""Which dataset a run trains on, and the snapshots of it that go with the run's checkpoints.

A run keeps the name that `--dataset` gives, its home, for its policy and its evaluations. Its
episodes are there too, until a resume forks a snapshot. No dataset is ever deleted here.
"""

import re
import secrets

from replaysvc_client import Client, InvalidInput, NotFound
from replaysvc_dreamer.checkpoint import Checkpoint
from replaysvc_dreamer.config import Config
from replaysvc_dreamer.team import Team


def choose_dataset(
    client: Client, home: str, config: Config, saved: Checkpoint | None, team: Team
) -> str:
    """The dataset to train on, the same on every rank. The leader forks it if need be."""
    if saved is None:
        return home
    if saved.snapshot and config.replay.snapshots:
        if saved.home != home:
            raise InvalidInput(
                f"the checkpoint goes with a snapshot of the run on dataset {saved.home!r}: give "
                f"that as --dataset, or set replay.snapshots=false to train on {home!r} as it is"
            )
        return _fork_name(home, team.total(_fork(client, saved) if team.leads else 0))
    dataset = saved.dataset if saved.home == home else home
    if team.leads and saved.snapshot:
        print(f"Not forking snapshot {_full_name(saved)!r}, which is kept", flush=True)
    elif team.leads and config.replay.snapshots:
        print(f"The checkpoint has no snapshot, so {dataset!r} is used as it is", flush=True)
    return dataset


class Snapshots:
    """One process's snapshots. They share a random prefix, so that it deletes no one else's."""

    def __init__(self, client: Client, dataset: str) -> None:
        self._client, self._dataset = client, dataset
        self._prefix = f"checkpoint-{secrets.token_hex(4)}"
        self._newest = ""

    def take(self, update: int) -> str:
        """Call before the checkpoint is written, so that it never names a missing snapshot."""
        name = f"{self._prefix}-{update}"
        if name != self._newest:
            self._client.dataset(self._dataset).snapshot(name)
            self._newest = name
        return name

    def prune(self) -> None:
        """Call once the checkpoint is on disk."""
        _delete_superseded(self._client, self._dataset, self._newest)


def _fork(client: Client, saved: Checkpoint) -> int:
    """Fork the checkpoint's snapshot, and return the fork's number. The snapshot stays."""
    pattern = re.compile(re.escape(_fork_name(saved.home, "")) + "([0-9]+)")
    forks = filter(None, (pattern.fullmatch(info.name) for info in client.datasets()))
    number = 1 + max((int(fork[1]) for fork in forks), default=0)
    name = _fork_name(saved.home, number)
    try:
        fork = client.dataset(_full_name(saved)).fork(name)
    except NotFound:
        raise NotFound(
            f"the checkpoint's snapshot {_full_name(saved)!r} is not in this store: set "
            f"replay.snapshots=false to resume on {saved.dataset!r} as it is"
        ) from None
    # An inherited limiter would wait for writers that know nothing of the fork. A learner with
    # actors sets its own.
    client.dataset(name, limiter=False)
    print(
        f"Forked snapshot {_full_name(saved)!r} as dataset {name!r}, with "
        f"{fork.info().steps:,} steps. Only actors of `replaysvc train` follow it there. "
        f"Dataset {saved.dataset!r} is kept.",
        flush=True,
    )
    # A crash right after the checkpoint leaves the snapshot before it.
    _delete_superseded(client, saved.dataset, saved.snapshot)
    return number


def _delete_superseded(client: Client, dataset: str, kept: str) -> None:
    """Delete the earlier snapshots of the process that made `kept`."""
    data = client.dataset(dataset)
    prefix, _, update = kept.rpartition("-")
    for about in data.snapshots():
        own, _, number = about.name.rpartition("-")
        if own == prefix and number.isdecimal() and int(number) < int(update):
            data.delete_snapshot(about.name)
            print(f"Deleted the superseded snapshot '{dataset}@{about.name}'", flush=True)


def _fork_name(home: str, number: int | str) -> str:
    return f"{home}.fork-{number}"


def _full_name(saved: Checkpoint) -> str:
    return f"{saved.dataset}@{saved.snapshot}"
