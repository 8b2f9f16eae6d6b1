"""Which node's disk holds which shard. Only a label in each shard's folder records that."""

import dataclasses
import json
import random
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from replaysvc_client import Conflict, InvalidInput, NotFound, ReplayError, StorageError

from ..storage.files import Files
from ..storage.lock import DirectoryLock

LABEL = "shard.json"
ADDRESS = "address"
# Above the ports of Ray's workers, and below those that the kernel hands to outgoing connections,
# so that nothing takes a shard's port while it restarts.
_PORTS = range(20_000, 32_768)


@dataclasses.dataclass(frozen=True)
class Label:
    store: str
    """A random id that the shards of one store share."""
    number: int
    count: int
    node: str
    """Where it ran last."""
    port: int = 0


def shard_folder(store: Path, number: int) -> Path:
    return store / f"shard-{number}"


def read_labels(store: Path) -> list[Label]:
    """Of the shards on this node."""
    if (store / "datasets").is_dir():
        raise InvalidInput(f"{store} is one server's store: shards need a directory of their own")
    labels = []
    for folder in sorted(store.glob("shard-*/")):
        if not folder.name.removeprefix("shard-").isdecimal():
            continue
        try:
            labels.append(Label(**json.loads((folder / LABEL).read_bytes())))
        except FileNotFoundError:
            if (folder / "datasets").is_dir():
                raise StorageError(f"{folder} holds data, but no {LABEL} to say whose") from None
            continue
        except (ValueError, TypeError) as error:
            raise StorageError(f"cannot read {folder / LABEL}: {error}") from None
        if folder != shard_folder(store, labels[-1].number):
            raise Conflict(f"{folder} holds shard {labels[-1].number}: give it its name back")
    return labels


def locate(
    store: Path, count: int, found: Mapping[str, Sequence[Label]], replace_lost: bool
) -> dict[int, Label]:
    """The label of each shard that exists, naming the node to run on. `found` is by node."""
    labels = [label for own in found.values() for label in own]
    if len({label.store for label in labels}) > 1:
        nodes = ", ".join(node for node, own in found.items() if own)
        raise Conflict(f"{store} holds shards of different stores, on {nodes}")
    if labels and labels[0].count != count:
        raise Conflict(
            f"{store} was made with {labels[0].count} shards, not {count}, and an episode's place "
            "depends on that number: ask for as many again, or use another directory"
        )
    located = {}
    for number in sorted({label.number for label in labels}):
        copies = {node: one for node, own in found.items() for one in own if one.number == number}
        # On a shared file system every node sees the same label.
        label, *others = set(copies.values())
        if others:
            raise Conflict(
                f"{shard_folder(store, number)} differs between {', '.join(copies)}: "
                "move away the copy that is out of date"
            )
        nodes_in_turn = list(copies)[number % len(copies) :]
        node = label.node if label.node in copies else nodes_in_turn[0]
        located[number] = dataclasses.replace(label, node=node)
    lost = [shard_folder(store, number).name for number in range(count) if number not in located]
    if located and lost and not replace_lost:
        raise NotFound(
            f"{store} lacks {', '.join(lost)} on every node ({', '.join(found)}): bring back the "
            "node or the disk, or go on without that data by --replace-lost (replace_lost=True)"
        )
    return located


def claim(store: Path, label: Label, taken: Sequence[int]) -> int:
    """Label the shard's folder on this node, and give its port: the last one if that is free."""
    files, folder = Files(), shard_folder(store, label.number)
    files.ensure_directory(folder)
    # Refuses a shard that another run is serving, before anything of it is changed.
    lock = DirectoryLock(folder)
    try:
        label = dataclasses.replace(label, port=free_port(taken, label.port))
        staged = folder / f".{LABEL}.partial"
        for stale in (staged, folder / ADDRESS):
            stale.unlink(missing_ok=True)
        files.write_file(staged, [json.dumps(dataclasses.asdict(label)).encode()])
        staged.replace(folder / LABEL)
        # Protects the label: without it, rows that are acknowledged later would be refused.
        files.sync_path(folder)
    finally:
        lock.release()
    return label.port


def free_port(taken: Sequence[int] = (), preferred: int = 0) -> int:
    for port in (preferred, *random.SystemRandom().sample(_PORTS, 100)):
        if port and port not in taken:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind(("", port))
                except OSError:
                    continue
                return port
    raise ReplayError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]}")
