"""The formats, by the names that `--format` takes. A known tool is mostly a row of this table."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from replaysvc.formats.alignment import subtree, under, zero_discounts
from replaysvc.formats.attributes import INSTRUCTIONS
from replaysvc.formats.columns import filled, flag, floats_as_bytes, join, require
from replaysvc.formats.containers import HDF5_SUFFIXES, open_tree
from replaysvc.formats.containers.table import open_lance
from replaysvc.formats.episode import Episode, Naming
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job
from replaysvc.formats.layout import Layout
from replaysvc.formats.names import ACTIONS, OBSERVATIONS, REWARDS
from replaysvc.formats.reader import read
from replaysvc.formats.splitting import Piece
from replaysvc.formats.tools import lerobot, lerobot_export, minari, plain_export
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import SET
from replaysvc_core.strings import TEXT
from replaysvc_core.tags import MAX_TAGS

T = TypeVar("T")
CRAFTER_NAME = re.compile(r"\d{8}T\d{6}-ach\d+-len\d+")
# ExORL's published files have the word in place of the time.
DRQV2_NAME = re.compile(r"(\d{8}T\d{6}|episode)_\d+_\d+")
_RANDOM_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]{32}-\d+")
_STEERING = ("aligned", "episodes", "action", "reward", "terminal")


class Format(NamedTuple):
    """One format that can be imported."""

    title: str
    layout: Layout | None
    # Paths that only this tool's files have all of. A part may be a pattern, and the last may
    # name an attribute. Formats that have no such sign are told apart in `detection`.
    signs: tuple[str, ...] = ()
    # Those of the files in which the signs count.
    suffixes: tuple[str, ...] = HDF5_SUFFIXES
    # In place of the layout's own.
    reader: Callable[[list[Path], Job], Iterator[Episode]] | None = None
    # The options that apply to it, if it has no layout.
    options: tuple[str, ...] = ()

    def read(self, files: list[Path], job: Job) -> Iterator[Episode]:
        """Raises InvalidInput for an option that this format cannot honour."""
        layout = self.layout and self.layout.steered(job.options)
        applies = set(self.options)
        if layout:
            flat = (layout.episodes or "last").startswith("last")
            moved = layout.aligned in ("from", None)
            has_done = layout.done or layout.terminal or layout.guesses or layout.pads_last
            has_done = has_done or (moved and not layout.observations)
            applies = {
                *_STEERING,
                *["time_limit"] * flat,
                *["autoreset"] * (flat or layout.guesses),
                *["done"] * bool(has_done),
            }
        for option in (*_STEERING, "done", "time_limit", "autoreset"):
            value = getattr(job.options, option)
            # The formats that have no layout are all aligned so.
            if (
                value is not None
                and option not in applies
                and (option, value) != ("aligned", "from")
            ):
                name = next(name for name, format in FORMATS.items() if format is self)
                raise InvalidInput(f"--{option.replace('_', '-')} does not apply to format {name}")
        if self.reader:
            return self.reader(files, job)
        assert self.layout
        return read(self.layout, files, job)


def _dreamer(piece: Piece, job: Job) -> None:
    if _RANDOM_NAME.fullmatch(piece.name):
        piece.naming = Naming.UNIQUE


def _crafter(piece: Piece, job: Job) -> None:
    require(piece.table, "image", "action", "discount")
    # The recorder fills row 0 with zeros, and a learner would take that discount for death.
    discount = piece.table["discount"]
    piece.table["discount"] = join([filled(discount, 1, 1), discount.cut(1)])


def _drqv2(piece: Piece, job: Job) -> None:
    require(piece.table, "observation", "action")
    if piece.name.startswith("episode_"):
        piece.naming = Naming.NUMBERED
    if not zero_discounts(piece.table, piece.table["action"].rows).true_rows().size:
        text = "no discount is 0, so no row is terminal; DrQ-v2's wrapper erases terminals"
        job.note(text, "episode")


def _ogbench(piece: Piece, job: Job) -> None:
    """The action beside the final observation was never taken."""
    for name in {"actions", "rewards", "masks"} & piece.table.keys():
        piece.table[name] = piece.table[name].cut(0, piece.table[name].rows - 1)


def _pictures_as_floats(piece: Piece, job: Job) -> None:
    for name in filter(job.options.picks, list(piece.table)):
        piece.table[name] = floats_as_bytes(piece.table[name])


def _robomimic(piece: Piece, job: Job) -> None:
    """Tags a demonstration with the file's splits that have it, such as `train` and `valid`."""
    masks = _once(_masks, piece.path)
    piece.tags = {
        name: True for name, demos in masks.items() if piece.name in demos and name != "source"
    }
    _stand_in(piece, "states", job)


def _libero(piece: Piece, job: Job) -> None:
    _robomimic(piece, job)
    # Unlike all else, it was saved before the action.
    if states := piece.table.get("states"):
        piece.table["states"] = join([states.cut(1), filled(states, 1)])
        piece.table[SET + "states"] = join([filled(flag(1), states.rows - 1, True), flag(1)])


def _isaac_lab(piece: Piece, job: Job) -> None:
    """`states` were saved after each step, and `initial_state` before the first."""
    table = piece.table
    for name, first in subtree(table, "initial_state").items():
        if (key := f"states/{name}".rstrip("/")) in table:
            table[key] = join([first.cut(0, 1), table[key]])
    _robomimic(piece, job)


def _d3rlpy(piece: Piece, job: Job) -> None:
    if not job.options.aligned and _once(_version, piece.path) is None:
        job.note(
            "it has no version; before 1.0, d3rlpy saved each reward beside the observation that "
            "came with it, and such a file needs --aligned action"
        )


def _aloha(piece: Piece, job: Job) -> None:
    # Every task's folder has the same names.
    piece.naming, piece.tags = Naming.NUMBERED, {}
    if "base_action" in piece.table:
        job.note("'base_action' moved with the action, as an extra; --rename makes it an action")
    if piece.value("compress"):
        job.note(
            "its pictures are read as any JPEG viewer shows them; ALOHA's own loader, which uses "
            "OpenCV, has their red and blue the other way round"
        )


def _maniskill(piece: Piece, job: Job) -> None:
    _stand_in(piece, "env_states", job)
    about = _once(_maniskill_json, piece.path)
    details = about.get(piece.name, {})
    piece.tags = {
        "env": about.get("env"),
        "seed": details.get("episode_seed"),
        "success": details.get("success"),
    }


def _rlds(piece: Piece, job: Job) -> None:
    """Open X-Embodiment's datasets have the instruction under several names."""
    names = (f"{group}{name}" for name in INSTRUCTIONS for group in ("", "observation/"))
    for name in (n for n in names if n in piece.table and piece.table[n].dtype == TEXT):
        if name.rpartition("/")[2] not in job.options.rename and not piece.table[name].shape:
            piece.table["task"] = piece.table.pop(name)
            piece.tags = {**(piece.tags or {}), "task": piece.table["task"].read(0, 1)[0]}
        return


def _stable_worldmodel(piece: Piece, job: Job) -> None:
    """A Lance table has every number as a list of float32, and its episodes' data beside it."""
    if piece.path.suffix != ".lance":
        return
    number = piece.table["episode_idx"].read(0, 1).item()
    if (side := piece.path.with_name(f"{piece.path.stem}_episodes.lance")).is_dir():
        data, numbers = _once(_episode_data, side)
        if (rows := np.flatnonzero(numbers == number)).size != 1:
            raise InvalidInput(f"{side.name} has {rows.size} rows for it")
        (values,) = data.take(rows).drop_columns("episode_idx").to_pylist()
        piece.attributes = {
            name: np.array(v, np.float32) if isinstance(v, list) else v
            for name, v in values.items()
        }


def _episode_data(path: Path) -> tuple[Any, Array]:
    data = open_lance(path)
    return data, data.to_table(["episode_idx"])["episode_idx"].to_numpy()


def _stand_in(piece: Piece, states: str, job: Job) -> None:
    if not subtree(piece.table, "obs") and (found := under(states, subtree(piece.table, states))):
        job.note("there are no observations, so the simulator's states stand in for them")
        piece.table |= {f"obs/{name}": piece.table.pop(name) for name in found}


def _once(read: Callable[[Path], T], path: Path) -> T:
    """What `read` gives for a file, without reading that again for each of its episodes."""
    return cast(T, _cached(read, path, path.stat().st_mtime_ns))


@functools.lru_cache(2)
def _cached(read: Callable[[Path], Any], path: Path, modified: int) -> Any:
    return read(path)


def _masks(path: Path) -> dict[str, set[str]]:
    # An episode needs room for a few other tags.
    masks = list(open_tree(path).table("mask").items())[: MAX_TAGS - 4]
    return {name: set(column.read().ravel().tolist()) for name, column in masks}


def _version(path: Path) -> Any:
    return open_tree(path).value("version")


def _maniskill_json(path: Path) -> dict[str, Any]:
    """Each episode's entry by its group's name, and the task under "env". The rows need neither."""
    try:
        about = json.loads(path.with_suffix(".json").read_bytes())
        episodes = {f"traj_{entry['episode_id']}": entry for entry in about["episodes"]}
        return episodes | {"env": about.get("env_info", {}).get("env_id")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


_PLURAL: dict[str, Any] = {"action": ("actions",), "reward": ("rewards",)}
_DREAMER = Layout("file", "to", prepare=_dreamer)
_ZARR = Layout("ends:meta/episode_ends", "to", root="data", axes="kept")
_TIME_STEPS: dict[str, Any] = {"aligned": "to", "observations": ("observation",), "axes": "usually"}
_D4RL = Layout(
    "last:terminals,timeouts",
    "from",
    observations=("observations",),
    **_PLURAL,
    terminal=("terminals",),
    spare=".*",
    # The policy's weights are saved there.
    ignored="metadata/.*",
)
_ROBOMIMIC = Layout(
    "groups:data/demo*",
    "from",
    observations=("obs",),
    **_PLURAL,
    done=("dones",),
    spare="(?!task$).*",
    prepare=_robomimic,
)
_IMITATION = Layout(
    "splits:indices",
    "from",
    observations=("obs",),
    action=("acts",),
    reward=("rews",),
    terminal=("terminal",),
    spare="infos",
)
# The names that most people give their arrays.
ANY = Layout(
    None,
    None,
    observations=OBSERVATIONS,
    guesses=True,
    action=ACTIONS,
    reward=REWARDS,
    outcomes="(is_)?success|fail|costs?|discounts|next[_./].*",
)

# Where several have a file's signs, the first is taken.
FORMATS = {
    "npz": Format(
        "dreamerv3-torch or DreamerV2",
        _DREAMER,
        reader=functools.partial(plain_export.read_npz, _DREAMER),
    ),
    "dreamerv3": Format(
        "DreamerV3 (JAX)",
        # These are the replay's own bookkeeping, and the latents that it caches.
        Layout("chunks", "action", spare="stepid|id|reset|consec|deter|stoch|(dyn|enc|dec)/.*"),
    ),
    "drqv2": Format("DrQ-v2 or ExORL", Layout("file", **_TIME_STEPS, prepare=_drqv2)),
    # Its `done` is true at a death and at the time limit alike, which is what `is_last` says. The
    # map, the inventory and the achievements are not what the player saw.
    "crafter": Format(
        "Crafter's recorder",
        Layout("file", "to", observed="image", ignored="done", prepare=_crafter),
    ),
    "minari": Format("Minari", None, reader=minari.read, options=("done",)),
    "d3rlpy1": Format(
        "d3rlpy 1",
        dataclasses.replace(
            _D4RL,
            episodes="last:episode_terminals",
            prepare=_d3rlpy,
        ),
        ("episode_terminals", "observations", "actions"),
        (*HDF5_SUFFIXES, ".npz"),
    ),
    "d3rlpy2": Format(
        "d3rlpy 2",
        Layout(
            "suffixes", "from", observations=("observations",), **_PLURAL, terminal=("terminated",)
        ),
        ("actions_0", "rewards_0", "observations_0*"),
    ),
    "d4rl": Format("D4RL", _D4RL),
    "vd4rl": Format("V-D4RL", Layout("shards", **_TIME_STEPS, ignored="step_type"), ("step_type",)),
    # Its terminals mark the row of the final observation, whatever ended the trajectory.
    "ogbench": Format(
        "OGBench",
        Layout(
            "last:terminals",
            "from",
            observations=("observations",),
            **_PLURAL,
            last=("terminals",),
            prepare=_ogbench,
        ),
    ),
    "libero": Format(
        "LIBERO",
        dataclasses.replace(_ROBOMIMIC, aligned="to", prepare=_libero, formerly=_ROBOMIMIC),
        ("data/bddl_file_name", "data/demo*/obs"),
    ),
    "isaaclab": Format(
        "Isaac Lab",
        dataclasses.replace(
            _ROBOMIMIC, ignored="initial_state(/.*)?", outcomes="states(/.*)?", prepare=_isaac_lab
        ),
        ("data/demo*/initial_state",),
    ),
    "robomimic": Format("robomimic", _ROBOMIMIC, ("data/demo*",)),
    "aloha": Format(
        "ALOHA or ACT",
        Layout(
            "file",
            "from",
            observations=("observations",),
            action=("action",),
            reward=("reward",),
            ignored="compress_len",
            prepare=_aloha,
        ),
        ("observations/qpos", "action"),
    ),
    "maniskill": Format(
        "ManiSkill",
        Layout(
            "groups:traj_*",
            "from",
            observations=("obs",),
            **_PLURAL,
            terminal=("terminated",),
            spare="env_states(/.*)?",
            outcomes="success|fail",
            prepare=_maniskill,
        ),
        ("traj_*/actions", "traj_*/terminated"),
    ),
    "stable-baselines": Format(
        "stable-baselines",
        Layout(
            "first:episode_starts",
            "from",
            observations=("obs",),
            **_PLURAL,
            ignored="episode_returns",
        ),
        ("episode_starts", "episode_returns", "obs", "actions"),
        (".npz",),
    ),
    "imitation": Format("imitation", _IMITATION, ("indices", "obs", "acts"), (".npz",)),
    "imitation-arrow": Format(
        "imitation 0.4 or later",
        dataclasses.replace(_IMITATION, episodes="groups:*"),
        ("0/acts", "0/obs", "0/terminal"),
        (".arrow",),
    ),
    "diffusion-policy": Format(
        "Diffusion Policy or UMI",
        dataclasses.replace(_ZARR, aligned="from", prepare=_pictures_as_floats),
    ),
    "lerobot": Format("LeRobot", None, reader=lerobot.read, options=("done",)),
    "zarr": Format(
        "replaysvc's zarr export", _ZARR, reader=functools.partial(plain_export.read_zarr, _ZARR)
    ),
    "rlds": Format(
        "RLDS",
        Layout(
            "records",
            "from",
            observations=("observation",),
            action=("action",),
            reward=("reward",),
            pads_last=True,
            prepare=_rlds,
        ),
    ),
    "stable-worldmodel": Format(
        "stable-worldmodel",
        # Each entry of an environment's `info` is an array, so `observation` is one among others.
        dataclasses.replace(
            ANY,
            aligned="action",
            observations=(),
            spare="id|render_time",
            keeps_values=True,
            prepare=_stable_worldmodel,
        ),
        ("ep_len", "ep_offset"),
    ),
    "table": Format("a table", ANY),
    "arrays": Format("plain arrays", ANY),
}
ALIASES = {
    **dict.fromkeys(("dreamerv3-torch", "dreamerv2"), "npz"),
    "act": "aloha",
}
WRITERS: dict[str, Callable[[Outgoing, Path], None]] = {
    "npz": plain_export.write_npz,
    "zarr": plain_export.write_zarr,
    "minari": minari.write,
    "lerobot": lerobot_export.write,
}
