"""robomimic's files: an HDF5 group of transitions for each demonstration."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaysvc.formats.alignment import (
    TransitionTable,
    apply_done,
    as_flags,
    name_observations,
    subtree,
    with_final_row,
)
from replaysvc.formats.columns import Table, count_rows, join, require
from replaysvc.formats.containers.hdf5 import columns_of, open_hdf5
from replaysvc.formats.episode import Episode, extras, source_tags
from replaysvc.formats.job import Job, by_number, mentions_action
from replaysvc_client.errors import InvalidInput

_OWN = ("obs", "next_obs", "actions", "rewards", "dones")
# An episode takes 64 tags.
_MAX_MASKS = 60


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for path in job.each(files):
        with job.skipping(path.name), open_hdf5(path) as file:
            masks = _masks(file)
            demos = [name for name in file["data"] if name.startswith("demo")]
            for name in job.each(sorted(demos, key=by_number)):
                origin = f"{name} of {path.name}"
                with job.skipping(origin):
                    columns, spare = _rows(columns_of(file["data"][name]), job)
                    tags = source_tags(path.name) | {m: True for m in masks if name in masks[m]}
                    yield Episode(
                        name,
                        origin,
                        columns,
                        tags=tags,
                        specs=extras(spare),
                        spare=frozenset(spare),
                    )


def _masks(file: Any) -> dict[str, set[str]]:
    """The demonstrations in each of the file's splits, such as `train` and `valid`."""
    masks = list(columns_of(file["mask"]).items())[:_MAX_MASKS] if "mask" in file else []
    return {
        name: {demo.decode() for demo in column.read().astype(bytes).ravel().tolist()}
        for name, column in masks
    }


def _rows(table: Table, job: Job) -> tuple[Table, set[str]]:
    """A demonstration's rows, and the fields that are left out by default."""
    require(table, "actions")
    steps = count_rows({n: c for n, c in table.items() if n.split("/")[0] in _OWN})
    others = {n: c for n, c in table.items() if n.split("/")[0] not in _OWN and c.rows == steps}
    outcomes = {name[:-1]: table[name] for name in ("actions", "rewards") if name in table}
    if "dones" in table:
        outcomes["done"] = as_flags(table["dones"])
    outcomes |= {n: c for n, c in others.items() if mentions_action(n) or job.options.is_action(n)}
    states = {name: column for name, column in others.items() if name not in outcomes}
    spare = {"done", *others}
    observations, reached = subtree(table, "obs"), subtree(table, "next_obs")
    if not observations:
        if "states" not in states:
            raise InvalidInput("it has neither observations nor simulator states")
        job.note("there are no observations, so the simulator's states stand in for them")
        observations = {"states": states.pop("states")}
        spare.remove("states")
    if reached.keys() >= observations.keys():
        observations = {n: join([c, reached[n].cut(steps - 1)]) for n, c in observations.items()}
        states = with_final_row(states)
    named = name_observations(observations)
    columns = TransitionTable(states | named, outcomes).align(job)
    return apply_done(columns, job), spare - named.keys()
