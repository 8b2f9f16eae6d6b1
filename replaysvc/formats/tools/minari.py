"""Minari's datasets: an HDF5 group, or an Arrow or Parquet folder, for each episode."""

import contextlib
import json
import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.alignment import (
    TransitionTable,
    as_flags,
    name_observations,
    subtree,
    under,
    zero_discounts,
)
from replaysvc.formats.attributes import keep_in_about, plain_value, sorted_out
from replaysvc.formats.columns import (
    BLOCK_BYTES,
    Column,
    Table,
    count_rows,
    cut_table,
    decoded,
    filled,
    flag,
    holds_jpeg,
    join,
    list_arrays,
    opaque,
    require,
    rows_in,
)
from replaysvc.formats.containers.arrow import open_episode, reshaped
from replaysvc.formats.containers.hdf5 import columns_of, open_hdf5
from replaysvc.formats.episode import MARK, Episode, extras, label, restore, source_tags
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job, blame, by_number, need
from replaysvc_client import Field
from replaysvc_core.errors import InvalidInput
from replaysvc_core.messages import Json
from replaysvc_core.strings import TEXT

MAIN_FILE = "main_data.hdf5"
METADATA = "metadata.json"
# Arrays with a row for each step, where observations have one more.
STEPWISE = ("actions", "rewards", "terminations", "truncations")
# The first that can be told not to take images for JPEG.
_VERSION = "0.5.4"
# The key of the dataset's `about` that has what an import found.
_ORIGIN = "minari"
# A compressed array costs a few kB of index.
_COMPRESS_BYTES = 16 << 10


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
        spaces = _spaces(about, job)
        for name in job.each(_names(list(file), "episode_", about)):
            origin = f"{name} of {MAIN_FILE}"
            with job.skipping(origin):
                if name not in file:
                    raise InvalidInput("it is missing")
                group = file[name]
                table = columns_of(group)
                if MARK in about and MARK in group.attrs:
                    list_arrays(table, job, name)
                    yield _exported(group.attrs[MARK], origin, table, about[MARK]["fields"])
                    continue
                table = {re.sub(r"/_index_(\d+)", r"/\1", key): c for key, c in table.items()}
                tags = _tags(source, dict(group.attrs), job)
                yield _episode(name, origin, _as_spaces(table, spaces, "hdf5"), tags, job)


def _from_arrow(folder: Path, about: Json, source: str, job: Job) -> Iterator[Episode]:
    spaces = _spaces(about, job)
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
            own = {}
            # The rows do not depend on this file.
            with contextlib.suppress(OSError, ValueError):
                own = dict(json.loads((folder / name / METADATA).read_bytes()))
            tags = _tags(source, own, job)
            yield _episode(name, origin, _as_spaces(table, spaces, "arrow"), tags, job)


def _names(present: list[str], prefix: str, about: Json) -> list[str]:
    """The episodes that are there, and those that should be."""
    names = {name for name in present if re.fullmatch(rf"{prefix}\d+", name)}
    total = int(about.get("total_episodes", 0))
    if len(names) < total:
        names |= {f"{prefix}{number}" for number in range(total)}
    return sorted(names, key=by_number)


def _tags(source: str, attributes: Json, job: Job) -> Json:
    """Without what Minari works out from the steps, but for `total_steps`."""
    values = {
        k: plain_value(v) for k, v in attributes.items() if not re.fullmatch("id|rewards_.*", k)
    }
    values = {key: value for key, value in values.items() if str(value) != "None"}
    tags, others = sorted_out(values, 0, job)
    if others:
        job.note(f"too long for an episode's tags, and so left out: {', '.join(others)}")
    return source_tags(source, job, **tags)


def _with_bounds(space: Json, change: Callable[[Any, list[int]], Any]) -> Json:
    """The space with other values for its boxes' bounds."""
    if isinstance(children := space.get("subspaces"), dict):
        return space | {"subspaces": {k: _with_bounds(v, change) for k, v in children.items()}}
    if children is not None:
        return space | {"subspaces": [_with_bounds(child, change) for child in children]}
    return space | {
        key: change(space[key], space["shape"]) for key in space.keys() & {"low", "high"}
    }


def _shortened(bound: Any, shape: list[int]) -> Any:
    """One number for all, as a picture's bounds would fill the dataset's about."""
    return np.ravel(bound)[0].item() if len(np.unique(bound)) == 1 else bound


def _spaces(about: Json, job: Job) -> dict[str, Json]:
    """The space of each array, by its path. The metadata goes to `about`, for an export."""
    if MARK in about:
        job.about = about[MARK].get("about", {})
    for key, value in () if MARK in about else about.items():
        if key in ("observation_space", "action_space"):
            # As text, since JSON has no infinity.
            value = json.dumps(_with_bounds(json.loads(value), _shortened))
        keep_in_about(job, _ORIGIN, key, plain_value(value))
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
        if column.dtype == TEXT:
            continue
        if column.dtype.hasobject and not holds_jpeg(column):
            table[path] = opaque(column)
        elif shape is not None and list(column.shape) == shape:
            continue
        # The `jpeg_encoding` key is newer than the encoding, so the bytes have to tell.
        elif holds_jpeg(column) and (column.dtype.hasobject or len(shape or ()) > 1):
            table[path] = decoded(column, extra, None if shape is None else tuple(shape))
        elif shape is not None and np.prod(shape) == np.prod(column.shape):
            table[path] = reshaped(column, shape)
    return table, classes


def _episode(name: str, origin: str, arrays: tuple[Table, Json], tags: Json, job: Job) -> Episode:
    table, classes = arrays
    list_arrays(table, job, name)
    job.aligned = "from"
    require(table, "rewards", "terminations")
    specs: dict[str, Json] = {}
    observations: Table = {}
    paths = {}
    for key, column in subtree(table, "observations").items():
        # The parts of a tuple have only numbers.
        named = name_observations(
            {f"obs/{key}" if key.split("/")[0].isdigit() else key: column}, job
        )
        observations |= named
        paths[min(named)] = path = f"observations/{key}".rstrip("/")
        specs[min(named)] = {"classes": classes.get(path)}
    for path in under("actions", subtree(table, "actions")):
        paths[field := path.replace("actions", "action", 1)] = path
        specs[field] = {"classes": classes.get(path)}
    if "paths" not in job.about.get(_ORIGIN, {}):
        keep_in_about(
            job, _ORIGIN, "paths", {job.options.rename.get(n, n): p for n, p in paths.items()}
        )
    if others := {path.partition("/")[0] for path in table} - {*STEPWISE, "observations", "infos"}:
        job.note(f"no part of an episode's steps, and so left out: {', '.join(sorted(others))}")
    died, cut = (
        bool(table[key].read(table[key].rows - 1).any()) if key in table else None
        for key in STEPWISE[2:]
    )
    if cut is not None and cut == died:
        # An export would take it for the opposite.
        tags["truncated"] = cut
    rows = count_rows(observations)
    if (stated := tags.pop("total_steps", rows - 1)) != rows - 1:
        raise InvalidInput(f"it has {rows - 1} steps, where its total_steps says {stated}")
    outcomes = under("action", subtree(table, "actions")) | {"reward": table["rewards"]}
    if count_rows(outcomes) != rows - 1:
        raise InvalidInput(f"it has {rows} observations for {count_rows(outcomes)} actions")
    infos = under("infos", subtree(table, "infos"))
    for key in (key for key, column in infos.items() if column.rows not in (rows - 1, rows)):
        job.note(f"{key!r} was left out where it does not have a row for each step", "episode")
    # An info that reset did not give belongs to the steps.
    outcomes |= {key: column for key, column in infos.items() if column.rows == rows - 1}
    observations |= {key: column for key, column in infos.items() if column.rows == rows}
    columns = TransitionTable(observations, outcomes, table["terminations"]).align(job).columns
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


def write(outgoing: Outgoing, folder: Path) -> None:
    """Write a Minari dataset in HDF5, with images that keep every bit."""
    origin = outgoing.about.get(_ORIGIN)
    origin = dict(origin) if isinstance(origin, dict) else {}
    paths, spaces = _paths(outgoing.fields), {}
    for kind in ("observation", "action"):
        names = [name for name, field in outgoing.fields.items() if field.role == kind]
        kept = _as_in_source(origin, kind, {name: outgoing.fields[name] for name in names})
        paths |= kept[1] if kept else {}
        space = kept[0] if kept else _space(outgoing.fields, paths, f"{kind}s")
        spaces[f"{kind}_space"] = json.dumps(space)
    if "reward" not in paths:
        outgoing.job.note("Minari needs rewards, and the dataset has none, so they are NaN")
    data = folder / "data"
    data.mkdir()
    episodes = steps = 0
    with open_hdf5(data / MAIN_FILE, "x") as file:
        for _, episode in outgoing:
            group = file.create_group(f"episode_{episodes}")
            _write_episode(group, episode, paths)
            group.attrs.update(id=episodes, total_steps=episode.rows - 1)
            episodes, steps = episodes + 1, steps + episode.rows - 1
    name = re.sub(r"[^-\w]", "_", outgoing.title)
    fields = {n: outgoing.specs[n] | {"path": path} for n, path in paths.items()}
    origin.pop("paths", None)
    about = origin | {
        "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
        "minari_version": _VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": steps,
        "dataset_size": round((data / MAIN_FILE).stat().st_size / 1e6, 1),
        **spaces,
        MARK: {"fields": fields, "about": outgoing.about},
    }
    (data / METADATA).write_text(json.dumps(about))


def _as_in_source(
    origin: Json, kind: str, fields: dict[str, Field]
) -> tuple[Json, dict[str, str]] | None:
    """The space that the fields were imported from, and their paths, if they still fill it."""
    paths = {n: p for n, p in origin.get("paths", {}).items() if p.startswith(kind)}
    if f"{kind}_space" not in origin or paths.keys() != fields.keys():
        return None
    whole = json.loads(origin[f"{kind}_space"])
    for name, path in paths.items():
        space, parts = whole, path.split("/")
        for at, part in enumerate(parts[1:], 1):
            is_tuple = isinstance(space.get("subspaces"), list)
            space = space.get("subspaces", {})[int(part) if is_tuple else part]
            parts[at] = f"_index_{part}" if is_tuple else part
        if tuple(space.get("shape", fields[name].shape)) != fields[name].shape:
            return None
        paths[name] = "/".join(parts)
    return _with_bounds(whole, lambda bound, shape: np.broadcast_to(bound, shape).tolist()), paths


def _paths(fields: dict[str, Field]) -> dict[str, str]:
    """Where each field goes in an episode's group. Minari passes over the group named MARK."""
    paths = {name: f"{MARK}/{name}" for name in ("is_first", "is_last", "is_terminal")}
    paths = {name: path for name, path in (paths | {"reward": "rewards"}).items() if name in fields}
    roots = {"observation": "observations", "action": "actions"}
    # What an import took from there goes back under the same names.
    paths |= {
        n: n
        for n, f in fields.items()
        if n.startswith("infos/") and f.role == "extra" and n[6:] not in fields
    }
    members: dict[str, list[str]] = {}
    for name, field in fields.items():
        if name not in paths:
            members.setdefault(roots.get(field.role, "infos"), []).append(name)
    for root, names in members.items():
        if root != "infos" and names in (["obs"], ["image"], ["action"]):
            paths[names[0]] = root
            continue
        prefix = (
            "action/" if root == "actions" and all(n.startswith("action/") for n in names) else ""
        )
        keys = {name.removeprefix(prefix): name for name in names}
        paths |= {name: f"{root}/{_key(key, keys)}" for key, name in keys.items()}
    return paths


def _key(name: str, siblings: dict[str, str]) -> str:
    """`a/b` nests, unless HDF5 cannot take one of its parts or `a` is a field too."""
    parts = name.split("/")
    parents = {"/".join(parts[:count]) for count in range(1, len(parts))}
    name = name.replace("%", "%25")
    if {"", "."} & set(parts) or parents & siblings.keys():
        return name.replace("/", "%2F").replace(".", "%2E") or "%"
    return name


def _write_episode(group: Any, episode: Episode, paths: dict[str, str]) -> None:
    columns, steps = episode.columns, episode.rows - 1
    for name, path in paths.items():
        column = columns[name]
        if path.split("/")[0] in STEPWISE:
            # Minari has no place for row 0's action and reward, which a trimmed episode has.
            if any(first.flat if (first := column.read(0, 1)).dtype.hasobject else first.tobytes()):
                _write_array(group, f"{MARK}/{path}", column.cut(0, 1))
            column = column.cut(1)
        _write_array(group, path, column)
    terminals = columns.get("is_terminal") or zero_discounts(columns, episode.rows)
    terminals = as_flags(terminals).cut(1)
    died = terminals.read(max(0, steps - 1)).any()
    _write_array(group, "terminations", terminals)
    tags = episode.tags if isinstance(episode.tags, dict) else {}
    cut = tags["truncated"] if isinstance(tags.get("truncated"), bool) else not died
    _write_array(group, "truncations", flag(steps, steps - 1 if cut else -1))
    if type(tags.get("seed")) is int:
        group.attrs["seed"] = tags["seed"]
    if "rewards" not in group:
        group["rewards"] = np.full(steps, np.nan)
    for root in ("observations", "actions", "infos"):
        if root not in group:
            group.create_group(root)
    group.attrs[MARK] = label(episode)


def _write_array(group: Any, path: str, column: Column) -> None:
    settings = {}
    if column.rows * column.row_bytes >= _COMPRESS_BYTES:
        # Whole chunks at a time, since a part of one would be compressed again and again.
        chunks = (min(column.rows, rows_in(BLOCK_BYTES, column.row_bytes)), *column.shape)
        settings = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
    dtype = need("h5py", "hdf5").string_dtype() if column.dtype == TEXT else column.dtype
    array = group.create_dataset(path, (column.rows, *column.shape), dtype, **settings)
    start = 0
    for block in column.blocks():
        array[start : start + len(block)] = block
        start += len(block)


def _space(fields: dict[str, Field], paths: dict[str, str], root: str) -> Json:
    top: Json = {"subspaces": {root: {"type": "Dict", "subspaces": {}}}}
    for name, path in paths.items():
        *parents, leaf = path.split("/")
        if path.split("/")[0] == root:
            space = top
            for key in parents:
                space = space["subspaces"].setdefault(key, {"type": "Dict", "subspaces": {}})
            space["subspaces"][leaf] = _leaf_space(fields[name])
    return dict(top["subspaces"][root])


def _leaf_space(field: Field) -> Json:
    """The store knows no bounds, so a Box has those of its dtype."""
    dtype, shape = field.dtype, field.shape
    if dtype == TEXT:
        return {
            "type": "Text",
            "min_length": 0,
            "max_length": 2**31 - 1,
            "charset": string.printable,
        }
    if field.classes and dtype.kind in "iu" and np.shape(field.classes) in ((), shape):
        if not shape:
            return {"type": "Discrete", "dtype": "int64", "start": 0, "n": field.classes}
        sizes = np.broadcast_to(field.classes, shape)
        about = {"nvec": sizes.tolist(), "start": np.zeros_like(sizes).tolist()}
        return {"type": "MultiDiscrete", "dtype": "int64", **about}
    bounds: tuple[float, float] = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(shape, bound, dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}
