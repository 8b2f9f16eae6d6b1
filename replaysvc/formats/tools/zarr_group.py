"""zarr groups with episodes end to end: Diffusion Policy's, UMI's and our export."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaysvc.formats.alignment import align_by_names, spans, with_flags
from replaysvc.formats.columns import Table, count_rows, cut_table, floats_as_bytes
from replaysvc.formats.episode import MARK, Episode, extras, restore, source_tags
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job
from replaysvc.storage.files import file_name
from replaysvc_client._core.arrays import Array
from replaysvc_client.errors import InvalidInput

if TYPE_CHECKING:
    from replaysvc.formats.containers.zarr import Group


def read_diffusion_policy(files: list[Path], job: Job) -> Iterator[Episode]:
    """The replay buffers of Diffusion Policy and UMI: a zarr group with episodes end to end."""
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


def open_group(path: Path, job: Job, *, complete: bool = False) -> "Group":
    """With `complete`, every chunk was written, and so an absent one is an error."""
    from replaysvc.formats.containers.zarr import Group

    def on_absent(key: str) -> None:
        if complete:
            raise InvalidInput(f"chunk {key} is missing")
        # Writers leave out a chunk that is all zeros, so this cannot be told from a lost file.
        job.note("absent chunks were read as blank; check that the copy is complete", "chunk")

    return Group(path, on_absent)


def episode_ends(group: "Group", table: Table, job: Job) -> Array:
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


def read_export(files: list[Path], job: Job) -> Iterator[Episode]:
    """replaysvc's own export: one plain zarr group, with the stored rows end to end."""
    for path in job.each(files):
        with job.skipping(path.name):
            marked = MARK in open_group(path, job).attributes()
            yield from _exported(path, job) if marked else _unmarked(path, job)


def _exported(path: Path, job: Job) -> Iterator[Episode]:
    group = open_group(path, job, complete=True)
    specs = group.attributes()[MARK]["fields"]
    table = {name: group.column(spec.pop("path")) for name, spec in specs.items()}
    ids, tags = (group.column(f"meta/episode_{name}") for name in ("ids", "tags"))
    ends = episode_ends(group, table, job)
    for number, start, stop in spans(ends - 1, int(ends[-1]), job):
        name, text = (column.read(number, number + 1).item() for column in (ids, tags))
        about = json.dumps({"id": name, "tags": json.loads(text)})
        yield restore(
            about, f"episode {number} of {path.name}", cut_table(table, start, stop), specs
        )


def _unmarked(path: Path, job: Job) -> Iterator[Episode]:
    """A group in the same layout, which the user has said is aligned as stored rows are."""
    group = open_group(path, job)
    table = {name: group.column(f"data/{name}") for name in group.arrays("data")}
    ends = episode_ends(group, table, job)
    for number, start, stop in spans(ends - 1, int(ends[-1]), job):
        columns = with_flags(cut_table(table, start, stop), stop - start)
        origin = f"episode {number} of {path.name}"
        yield Episode(f"episode_{number}", origin, columns, tags=source_tags(path.name))


def write(outgoing: Outgoing, folder: Path) -> None:
    from replaysvc.formats.containers.zarr import ArrayWriter, write_group

    paths = {name: f"data/{file_name(name)}" for name in outgoing.fields}
    fields = {name: spec | {"path": paths[name]} for name, spec in outgoing.specs.items()}
    alignment = "row t holds observation t, and the action and reward that led to it"
    write_group(folder, {MARK: {"alignment": alignment, "fields": fields}})
    write_group(folder / "data")
    write_group(folder / "meta")
    rows = sum(summary.rows for summary in outgoing.summaries)
    data = {
        name: ArrayWriter(folder / paths[name], field.dtype, field.shape, rows)
        for name, field in outgoing.fields.items()
    }
    id_length = max(len(summary.id) for summary in outgoing.summaries)
    tags_length = max(len(json.dumps(summary.tags)) for summary in outgoing.summaries)
    meta = [
        ArrayWriter(
            folder / "meta" / f"episode_{name}", np.dtype(dtype), (), len(outgoing.summaries)
        )
        for name, dtype in (("ends", "i8"), ("ids", f"U{id_length}"), ("tags", f"U{tags_length}"))
    ]
    end = 0
    for summary, episode in outgoing:
        for name, column in episode.columns.items():
            for block in column.blocks():
                data[name].append(block)
        end += episode.rows
        for writer, value in zip(meta, (end, summary.id, json.dumps(summary.tags)), strict=True):
            writer.append(np.array([value]))
    for writer in (*data.values(), *meta):
        writer.finish()
