"""The formats, by the names that `--format` takes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from replaysvc.formats.episode import Episode
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job
from replaysvc.formats.tools import (
    dreamerv3,
    episode_npz,
    flat,
    lerobot,
    minari,
    robomimic,
    zarr_group,
)


class Format(NamedTuple):
    """One format that can be imported: its reader, and how to describe it."""

    title: str
    read: Callable[[list[Path], Job], Iterator[Episode]]
    # What is done to its rows, as a dry run says it.
    alignment: str
    # The options that only some formats have.
    flags: tuple[str, ...] = ()


_KEPT = "to (each row has the action that led to it); nothing is shifted"
_MOVED = "from (each row has the action taken at it); actions and rewards move one row later"

FORMATS = {
    "npz": Format("dreamerv3-torch or DreamerV2", episode_npz.read_dreamer, _KEPT),
    "dreamerv3": Format(
        "DreamerV3 (JAX)", dreamerv3.read, "action from, reward to; only actions move one row later"
    ),
    "drqv2": Format("DrQ-v2 or ExORL", episode_npz.read_drqv2, _KEPT),
    "crafter": Format("Crafter's recorder", episode_npz.read_crafter, _KEPT),
    "minari": Format("Minari", minari.read, _MOVED),
    "d4rl": Format("D4RL", flat.read_d4rl, _MOVED, ("done", "time_limit")),
    "vd4rl": Format("V-D4RL", flat.read_vd4rl, _KEPT),
    "ogbench": Format("OGBench", flat.read_ogbench, _MOVED),
    "robomimic": Format("robomimic", robomimic.read, _MOVED, ("done",)),
    "diffusion-policy": Format(
        "Diffusion Policy or UMI", zarr_group.read_diffusion_policy, _MOVED, ("done",)
    ),
    "lerobot": Format("LeRobot", lerobot.read, _MOVED, ("done",)),
    "zarr": Format("replaysvc's zarr export", zarr_group.read_export, _KEPT),
}
ALIASES = {"dreamerv3-torch": "npz", "dreamerv2": "npz"}

WRITERS: dict[str, Callable[[Outgoing, Path], None]] = {
    "npz": episode_npz.write,
    "zarr": zarr_group.write,
    "minari": minari.write,
}
