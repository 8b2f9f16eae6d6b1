"""The replay buffers of Diffusion Policy and UMI: a zarr group with episodes end to end."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client.errors import InvalidInput

from .alignment import align_by_names, spans
from .columns import Table, count_rows, cut_table
from .containers.zarr import Group
from .episode import Episode, extras, source_tags
from .job import Job
from .pixels import floats_as_bytes


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for path in job.each(files):
        with job.skipping(path.name):
            group = open_group(path, job)
            table = {name: group.column(f"data/{name}") for name in group.arrays("data")}
            for name, column in table.items():
                if job.options.picks(name):
                    table[name] = floats_as_bytes(column)
            ends = episode_ends(group, table, job)
            for number, start, stop in spans(ends - 1, int(ends[-1]), job):
                yield Episode(
                    f"episode_{number}",
                    f"episode {number} of {path.name}",
                    align_by_names(cut_table(table, start, stop), job),
                    tags=source_tags(path.name),
                    specs=extras({"done"}),
                    spare=frozenset({"done"}),
                )


def open_group(path: Path, job: Job) -> Group:
    def note(key: str) -> None:
        # Writers leave out a chunk that is all zeros, so this cannot be told from a lost file.
        job.note("absent chunks were read as blank; check that the copy is complete", "chunk")

    return Group(path, note)


def episode_ends(group: Group, table: Table, job: Job) -> Array:
    """The row after each episode's last."""
    ends = group.column("meta/episode_ends").read().astype(np.int64)
    if not ends.size or not ends[-1]:
        raise InvalidInput("it holds no episodes")
    if ends.ndim != 1 or (np.diff(ends, prepend=0) < 0).any():
        raise InvalidInput("meta/episode_ends is not a rising list of row numbers")
    # A recorder that was killed has grown some of the arrays, and not yet noted the end.
    rows = count_rows(cut_table(table, 0, int(ends[-1])))
    if rows < ends[-1]:
        raise InvalidInput(f"its arrays have {rows} rows, but its episodes end at {ends[-1]}")
    beyond = max(column.rows for column in table.values()) - rows
    job.note("rows after the last episode's end were dropped", "row", beyond)
    return ends
