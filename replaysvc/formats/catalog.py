"""The formats, by the names that `--format` takes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from . import (
    crafter,
    d4rl,
    diffusion_policy,
    dreamer_npz,
    dreamerv3,
    drqv2,
    lerobot,
    minari,
    minari_export,
    ogbench,
    robomimic,
    vd4rl,
    zarr_group,
)
from .episode import Episode
from .job import Job
from .outgoing import Outgoing


class Format(NamedTuple):
    title: str
    read: Callable[[list[Path], Job], Iterator[Episode]]
    # What is done to its rows, as a dry run says it.
    alignment: str
    # The options that only some formats have.
    flags: tuple[str, ...] = ()


_KEPT = "to (each row has the action that led to it); nothing is shifted"
_MOVED = "from (each row has the action taken at it); actions and rewards move one row later"

FORMATS = {
    "npz": Format("dreamerv3-torch or DreamerV2", dreamer_npz.read, _KEPT),
    "dreamerv3": Format(
        "DreamerV3 (JAX)", dreamerv3.read, "action from, reward to; only actions move one row later"
    ),
    "drqv2": Format("DrQ-v2 or ExORL", drqv2.read, _KEPT),
    "crafter": Format("Crafter's recorder", crafter.read, _KEPT),
    "minari": Format("Minari", minari.read, _MOVED),
    "d4rl": Format("D4RL", d4rl.read, _MOVED, ("done", "time_limit")),
    "vd4rl": Format("V-D4RL", vd4rl.read, _KEPT),
    "ogbench": Format("OGBench", ogbench.read, _MOVED),
    "robomimic": Format("robomimic", robomimic.read, _MOVED, ("done",)),
    "diffusion-policy": Format("Diffusion Policy or UMI", diffusion_policy.read, _MOVED, ("done",)),
    "lerobot": Format("LeRobot", lerobot.read, _MOVED, ("done",)),
    "zarr": Format("replaysvc's zarr export", zarr_group.read, _KEPT),
}
ALIASES = {"dreamerv3-torch": "npz", "dreamerv2": "npz"}

WRITERS: dict[str, Callable[[Outgoing, Path], None]] = {
    "npz": dreamer_npz.write,
    "zarr": zarr_group.write,
    "minari": minari_export.write,
}
