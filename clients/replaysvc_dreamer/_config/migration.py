"""Brings the settings that an earlier release saved with a run up to date. Imports no torch."""

from collections.abc import Collection, Mapping
from typing import Any

from replaysvc_client import InvalidInput

# Saved runs still name these presets. Each is now a file in examples/configs, over `size12m`.
RETIRED_PRESETS = ("tiny", "small", "standard")
# The settings that saved runs may lack, with the values that those runs behaved as.
_ADDED_SETTINGS = {
    "cuda_graph": False,
    "model.blocks": 0,
    "model.prior_layers": 1,
    "model.image_networks": "strided",
    "model.reward_layers": 0,
    "model.reward_input": "state",
    "model.norm": "layer",
    "model.bias": False,
    "model.action_init_scale": 1.0,
    "model.action_floor": 0.0,
    "loss.image_scale": 1.0,
    "loss.vector_scale": 1.0,
    "loss.reward_scale": 1.0,
    "behavior.starts": 0,
    "behavior.discrete_entropy_scale": 1.0,
    "behavior.weighting": "lagged",
    "behavior.replay_critic": 0.0,
    "replay.mode": "stitch",
    "evaluation.sample": False,
}


def upgraded(saved: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """A saved run has every setting of its time, and so needs nothing from its preset.

    Other settings are returned as they are. Raises InvalidInput if they name a retired preset.
    """
    settings, preset = _ADDED_SETTINGS | dict(saved), saved.get("preset")
    if settings.keys() >= set(known):
        return settings | ({"preset": "size12m"} if preset in RETIRED_PRESETS else {})
    if preset in RETIRED_PRESETS:
        raise InvalidInput(
            f"there is no preset {preset!r} any more: in its place, give "
            f"--config examples/configs/{preset}.yaml from a clone of replaysvc"
        )
    return dict(saved)
