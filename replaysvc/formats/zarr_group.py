"""replaysvc's own export: one plain zarr group, with the stored rows end to end."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc_client.errors import InvalidInput

from ..storage.names import file_name
from .alignment import spans, with_flags
from .columns import cut_table
from .containers.zarr import ArrayWriter, Group, write_group
from .diffusion_policy import episode_ends, open_group
from .episode import MARK, Episode, restore, source_tags
from .job import Job
from .outgoing import Outgoing


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for path in job.each(files):
        with job.skipping(path.name):
            marked = MARK in Group(path).attributes()
            yield from _exported(path, job) if marked else _unmarked(path, job)


def _exported(path: Path, job: Job) -> Iterator[Episode]:
    def refuse(key: str) -> None:
        raise InvalidInput(f"chunk {key} is missing")

    group = Group(path, refuse)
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
    paths = {name: f"data/{file_name(name)}" for name in outgoing.fields}
    fields = {name: spec | {"path": paths[name]} for name, spec in outgoing.specs.items()}
    alignment = "row t holds observation t, and the action and reward that led to it"
    write_group(folder, {MARK: {"alignment": alignment, "fields": fields}})
    write_group(folder / "data")
    write_group(folder / "meta")
    data = {
        name: ArrayWriter(folder / paths[name], field.dtype, field.shape)
        for name, field in outgoing.fields.items()
    }
    id_length = max(len(summary.id) for summary in outgoing.summaries)
    tags_length = max(len(json.dumps(summary.tags)) for summary in outgoing.summaries)
    meta = [
        ArrayWriter(folder / "meta" / f"episode_{name}", np.dtype(dtype), ())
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
