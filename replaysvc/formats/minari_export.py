"""Writes a Minari dataset in HDF5, with images that keep every bit."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc_client import Field

from .alignment import as_flags, zero_discounts
from .columns import BLOCK_BYTES, Column, flag, rows_in
from .containers.hdf5 import open_hdf5
from .episode import MARK, Episode, label
from .minari import MAIN_FILE, METADATA, STEPWISE, Json
from .outgoing import Outgoing

# The first that can be told not to take images for JPEG.
_VERSION = "0.5.4"
_NO_ACTION = {"type": "Discrete", "dtype": "int64", "start": 0, "n": 1}
# A compressed array costs a few kB of index.
_COMPRESS_BYTES = 16 << 10


def write(outgoing: Outgoing, folder: Path) -> None:
    paths = _paths(outgoing.fields)
    roots = {path.split("/")[0] for path in paths.values()}
    for root in sorted({"actions", "rewards"} - roots):
        outgoing.job.note(f"Minari needs {root}, and the dataset has none, so zeros were written")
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
    actions = _space(outgoing.fields, paths, "actions") if "actions" in roots else _NO_ACTION
    about = {
        "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
        "minari_version": _VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": steps,
        "dataset_size": round((data / MAIN_FILE).stat().st_size / 1e6, 1),
        "observation_space": json.dumps(_space(outgoing.fields, paths, "observations")),
        "action_space": json.dumps(actions),
        MARK: {"fields": {n: outgoing.specs[n] | {"path": path} for n, path in paths.items()}},
    }
    (data / METADATA).write_text(json.dumps(about))


def _paths(fields: dict[str, Field]) -> dict[str, str]:
    """Where each field goes in an episode's group. Minari passes over the group named MARK."""
    paths = {name: f"{MARK}/{name}" for name in ("is_first", "is_last", "is_terminal")}
    paths = {name: path for name, path in (paths | {"reward": "rewards"}).items() if name in fields}
    roots = {"observation": "observations", "action": "actions"}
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
            if any(column.read(0, 1).tobytes()):
                _write_array(group, f"{MARK}/{path}", column.cut(0, 1))
            column = column.cut(1)
        _write_array(group, path, column)
    terminals = columns.get("is_terminal") or zero_discounts(columns, episode.rows)
    terminals = as_flags(terminals).cut(1)
    died = terminals.read(max(0, steps - 1)).any()
    _write_array(group, "terminations", terminals)
    _write_array(group, "truncations", flag(steps, -1 if died else steps - 1))
    for root, dtype in (("actions", np.int64), ("rewards", np.float64)):
        if root not in group:
            group.create_dataset(root, (steps,), dtype)
    for root in ("observations", "infos"):
        if root not in group:
            group.create_group(root)
    group.attrs[MARK] = label(episode)


def _write_array(group: Any, path: str, column: Column) -> None:
    settings = {}
    if column.rows * column.row_bytes >= _COMPRESS_BYTES:
        # Whole chunks at a time, since a part of one would be compressed again and again.
        chunks = (min(column.rows, rows_in(BLOCK_BYTES, column.row_bytes)), *column.shape)
        settings = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
    array = group.create_dataset(path, (column.rows, *column.shape), column.dtype, **settings)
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
    if field.classes and dtype.kind in "iu" and np.shape(field.classes) in ((), shape):
        if not shape:
            return _NO_ACTION | {"n": field.classes}
        sizes = np.broadcast_to(field.classes, shape)
        about = {"nvec": sizes.tolist(), "start": np.zeros_like(sizes).tolist()}
        return {"type": "MultiDiscrete", "dtype": "int64", **about}
    bounds: tuple[float, float] = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(shape, bound, dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}
