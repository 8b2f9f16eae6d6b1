"""Minari's datasets: an HDF5 group, or an Arrow or Parquet folder, for each episode."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc_client.errors import InvalidInput

from .alignment import Transitions, name_observations, subtree, under
from .columns import Column, Table, as_text, count_rows, cut_table, filled, join, require
from .containers.arrow import open_episode, reshaped
from .containers.hdf5 import columns_of, open_hdf5
from .episode import MARK, Episode, extras, restore, source_tags
from .job import Job
from .ordering import by_number
from .pixels import decoded
from .problems import blame

MAIN_FILE = "main_data.hdf5"
METADATA = "metadata.json"
# Arrays with a row for each step, where observations have one more.
STEPWISE = ("actions", "rewards", "terminations", "truncations")
Json = dict[str, Any]


def read(folders: list[Path], job: Job) -> Iterator[Episode]:
    """Takes the dataset's `data` folder."""
    (folder,) = folders
    with job.skipping(METADATA):
        path = folder / METADATA
        about: Json = json.loads(path.read_bytes()) if path.exists() else {}
        source = str(about.get("dataset_id") or folder.parent.name)
        in_hdf5 = about.get("data_format", "hdf5") == "hdf5"
        yield from (_from_hdf5 if in_hdf5 else _from_arrow)(folder, about, source, job)


def _from_hdf5(folder: Path, about: Json, source: str, job: Job) -> Iterator[Episode]:
    with job.skipping(MAIN_FILE), open_hdf5(folder / MAIN_FILE) as file:
        # Before version 0.5, the metadata is in the file.
        about = about or dict(file.attrs)
        spaces = _spaces(about)
        for name in job.each(_names(list(file), "episode_", about)):
            origin = f"{name} of {MAIN_FILE}"
            with job.skipping(origin):
                if name not in file:
                    raise InvalidInput("it is missing")
                group = file[name]
                table = columns_of(group)
                if MARK in about and MARK in group.attrs:
                    yield _exported(group.attrs[MARK], origin, table, about[MARK]["fields"])
                    continue
                table = {re.sub(r"/_index_(\d+)", r"/\1", key): c for key, c in table.items()}
                tags = source_tags(source, seed=_seed(group.attrs.get("seed")))
                yield _episode(name, origin, _as_spaces(table, spaces, "hdf5"), tags, job)


def _from_arrow(folder: Path, about: Json, source: str, job: Job) -> Iterator[Episode]:
    spaces = _spaces(about)
    for name in job.each(_names([path.name for path in folder.iterdir()], "", about)):
        origin = f"{folder.name}/{name}"
        with job.skipping(origin):
            parts = []
            for path in sorted((folder / name).glob("part-*"), key=lambda p: by_number(p.name)):
                with blame(f"{origin}/{path.name}"):
                    parts.append(open_episode(path, "arrow"))
            if not parts:
                raise InvalidInput("its data is missing")
            table = {key: join([part[key] for part in parts]) for key in parts[0]}
            # The last row of these is padding.
            padded = {key: c for key, c in table.items() if key.split("/")[0] in STEPWISE}
            table |= cut_table(padded, 0, count_rows(table) - 1)
            seed = None
            # The rows do not depend on this file.
            with contextlib.suppress(OSError, ValueError):
                seed = json.loads((folder / name / METADATA).read_bytes()).get("seed")
            tags = source_tags(source, seed=_seed(seed))
            yield _episode(name, origin, _as_spaces(table, spaces, "arrow"), tags, job)


def _names(present: list[str], prefix: str, about: Json) -> list[str]:
    """The episodes that are there, and those that should be."""
    names = {name for name in present if re.fullmatch(rf"{prefix}\d+", name)}
    total = int(about.get("total_episodes", 0))
    if len(names) < total:
        names |= {f"{prefix}{number}" for number in range(total)}
    return sorted(names, key=by_number)


def _seed(value: Any) -> int | None:
    return int(value) if isinstance(value, (int, np.integer)) else None


def _spaces(about: Json) -> dict[str, Json]:
    """The space of each array, by its path."""
    spaces = {}

    def visit(path: str, space: Json) -> None:
        children = space.get("subspaces")
        if children is None:
            spaces[path] = {key: space[key] for key in space.keys() - {"low", "high"}}
        for key, child in (
            children.items() if isinstance(children, dict) else enumerate(children or ())
        ):
            visit(f"{path}/{key}", child)

    for kind in ("observation", "action"):
        if f"{kind}_space" in about:
            visit(f"{kind}s", json.loads(about[f"{kind}_space"]))
    return spaces


def _as_spaces(table: Table, spaces: dict[str, Json], extra: str) -> tuple[Table, Json]:
    """The arrays in the shapes of their spaces, and the classes of those that are discrete."""
    classes = {}
    for path, column in table.items():
        space = spaces.get(path, {})
        kind = space.get("type")
        shape = space.get("shape")
        if kind in ("Discrete", "MultiDiscrete"):
            sizes = space["n" if kind == "Discrete" else "nvec"]
            shape = list(np.shape(sizes))
            if not np.any(space.get("start", 0)) and len(shape) < 2:
                classes[path] = sizes
        elif kind == "MultiBinary":
            shape = np.atleast_1d(space["n"]).tolist()
        if kind == "Text" or (column.dtype.hasobject and not _is_jpeg(column)):
            table[path] = as_text(column)
        elif shape is not None and list(column.shape) == shape:
            continue
        # The `jpeg_encoding` key is newer than the encoding, so the bytes have to tell.
        elif _is_jpeg(column) and (column.dtype.hasobject or len(shape or ()) > 1):
            table[path] = decoded(column, extra, None if shape is None else tuple(shape))
        elif shape is not None and np.prod(shape) == np.prod(column.shape):
            table[path] = reshaped(column, shape)
    return table, classes


def _is_jpeg(column: Column) -> bool:
    """Files of one length are saved as a plain array of bytes."""
    if not column.rows or not (column.dtype.hasobject or column.dtype == np.uint8):
        return False
    first = column.read(0, 1)[0]
    if not isinstance(first, (bytes, np.ndarray)) or np.ndim(first) > 1:
        return False
    data = bytes(first)
    return data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9")


def _episode(name: str, origin: str, arrays: tuple[Table, Json], tags: Json, job: Job) -> Episode:
    table, classes = arrays
    require(table, "rewards", "terminations")
    specs: dict[str, Json] = {}
    observations: Table = {}
    for key, column in subtree(table, "observations").items():
        # The parts of a tuple have only numbers.
        named = name_observations({f"obs/{key}" if key.split("/")[0].isdigit() else key: column})
        observations |= named
        specs[min(named)] = {"classes": classes.get(f"observations/{key}".rstrip("/"))}
    for path in under("actions", subtree(table, "actions")):
        specs[path.replace("actions", "action", 1)] = {"classes": classes.get(path)}
    rows = count_rows(observations)
    outcomes = under("action", subtree(table, "actions")) | {"reward": table["rewards"]}
    if count_rows(outcomes) != rows - 1:
        raise InvalidInput(f"it has {rows} observations for {count_rows(outcomes)} actions")
    infos = under("infos", subtree(table, "infos"))
    # An info that reset did not give belongs to the steps.
    outcomes |= {key: column for key, column in infos.items() if column.rows == rows - 1}
    observations |= {key: column for key, column in infos.items() if column.rows == rows}
    columns = Transitions(observations, outcomes, table["terminations"]).align(job)
    specs |= extras(infos, optional=True)
    return Episode(name, origin, columns, tags=tags, specs=specs, spare=frozenset(infos))


def _exported(text: str, origin: str, table: Table, fields: dict[str, Json]) -> Episode:
    columns, specs = {}, {}
    for name, spec in fields.items():
        specs[name] = dict(spec)
        path = specs[name].pop("path")
        require(table, path)
        columns[name] = column = table[path]
        if path.split("/")[0] in STEPWISE:
            columns[name] = join([table.get(f"{MARK}/{path}", filled(column, 1)), column])
    count_rows(columns)
    return restore(text, origin, columns, specs)
