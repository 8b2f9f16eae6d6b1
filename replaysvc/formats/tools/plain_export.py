"""Our own exports, and the way back: a folder of .npz files, or one zarr group.

zarr-python imports slowly, so it is imported only where a group is met.
"""

import hashlib
import json
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc.formats.alignment import zero_discounts
from replaysvc.formats.columns import count_rows, list_arrays
from replaysvc.formats.containers.npz import open_npz, write_member
from replaysvc.formats.end_to_end import EndToEnd
from replaysvc.formats.episode import MARK, Episode, label, restore
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job, Stop
from replaysvc.formats.layout import Layout
from replaysvc.formats.reader import read
from replaysvc.storage.files import file_name
from replaysvc_core.errors import InvalidInput

_PREFIX = f"{MARK} ".encode()
_MAX_COMMENT_BYTES = 0xFFFF
ABOUT = f"{MARK}-about.json"


def read_npz(layout: Layout, files: list[Path], job: Job) -> Iterator[Episode]:
    """Files that no export wrote are read by `layout`."""
    for path in job.each(files):
        with job.skipping(path.name):
            with zipfile.ZipFile(path) as file:
                comment = file.comment
            if not comment.startswith(_PREFIX):
                yield from read(layout, [path], job)
                continue
            _check_unsteered(layout, job)
            list_arrays((archive := open_npz(path)).columns, job)
            specs = {name: json.loads(text) for name, text in archive.comments.items() if text}
            if not job.about and (about := path.with_name(ABOUT)).is_file():
                job.about = json.loads(about.read_bytes())
            # A field's name may differ from that of its member.
            names = {spec.pop("name", member): member for member, spec in specs.items()}
            specs = {name: specs[member] for name, member in names.items()}
            columns = {name: archive.columns[member] for name, member in names.items()}
            count_rows(columns)
            yield restore(comment.removeprefix(_PREFIX).decode(), path.name, columns, specs)


def write_npz(outgoing: Outgoing, folder: Path) -> None:
    """Ids, tags and the schema go in zip comments: to loaders, every array is a field."""
    started = 0.0
    if outgoing.about:
        (folder / ABOUT).write_text(json.dumps(outgoing.about))
    for number, (summary, episode) in enumerate(outgoing):
        # Loaders order the files by name, and take the last part for the number of rows.
        started = max(started, summary.started)
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(started))
        digest = hashlib.sha256(episode.name.encode()).hexdigest()[:12]
        comment = _PREFIX + label(episode).encode()
        if len(comment) > _MAX_COMMENT_BYTES:
            outgoing.job.note("tags that take over 64 kB were left out", "episode")
            episode.tags = None
            comment = _PREFIX + label(episode).encode()
        path = folder / f"{stamp}-{number:09d}_{digest}-{episode.rows}.npz"
        with zipfile.ZipFile(path, "x") as file:
            file.comment = comment
            for name, column in episode.columns.items():
                spec = outgoing.specs[name] | {"name": name}
                write_member(file, name, column, json.dumps(spec).encode())
            if "is_terminal" not in episode.columns:
                # dreamerv3-torch needs it. With no comment, it is not imported again.
                write_member(
                    file, "is_terminal", zero_discounts(episode.columns, episode.rows), b""
                )


def read_zarr(layout: Layout, files: list[Path], job: Job) -> Iterator[Episode]:
    """Groups that no export wrote are read by `layout`."""
    from replaysvc.formats.containers.zarr import Group

    def on_absent(key: str) -> None:
        # An export writes every chunk.
        raise InvalidInput(f"chunk {key} is missing")

    for path in job.each(files):
        with job.skipping(path.name):
            group = Group(path, on_absent)
            if MARK not in group.attributes():
                yield from read(layout, [path], job)
                continue
            _check_unsteered(layout, job)
            specs = group.attributes()[MARK]["fields"]
            job.about = group.attributes()[MARK].get("about", {})
            table = {name: group.column(spec.pop("path")) for name, spec in specs.items()}
            list_arrays(table, job, "data")
            ends, ids, tags = (
                group.column(f"meta/episode_{name}") for name in ("ends", "ids", "tags")
            )
            flat = EndToEnd(path, table, min(column.rows for column in table.values()), job)
            stops = flat.stops("ends", ends, "meta/episode_ends", with_finals=False)
            for number, piece in enumerate(flat.pieces(stops)):
                name, text = (column.read(number, number + 1).item() for column in (ids, tags))
                about = json.dumps({"id": name, "tags": json.loads(text)})
                yield restore(about, piece.origin, piece.table, specs)


def write_zarr(outgoing: Outgoing, folder: Path) -> None:
    from replaysvc.formats.containers.zarr import ArrayWriter, write_group

    paths = {name: f"data/{file_name(name)}" for name in outgoing.fields}
    fields = {name: spec | {"path": paths[name]} for name, spec in outgoing.specs.items()}
    alignment = "row t holds observation t, and the action and reward that led to it"
    write_group(folder, {MARK: {"alignment": alignment, "fields": fields, "about": outgoing.about}})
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


def _check_unsteered(layout: Layout, job: Job) -> None:
    job.aligned = "to"
    if layout.steered(job.options) != layout:
        raise Stop("an export says how its rows are laid out, so no flag can say otherwise")
