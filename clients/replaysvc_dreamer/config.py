"""The settings of a training run, and the named sizes. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelConfig:
    """The shape of the world model. The defaults are DreamerV3's."""

    deterministic: int = 512
    latents: int = 32
    classes: int = 32
    unimix: float = 0.01
    hidden: int = 512
    image_depth: int = 32
    vector_layers: int = 5
    vector_width: int = 1024
    head_layers: int = 2
    reward_bins: int = 255

    @property
    def state_size(self) -> int:
        return self.deterministic + self.latents * self.classes


@dataclass(frozen=True)
class TrainConfig:
    """One run. It ends at `steps` updates or after `seconds`; 0 switches either limit off."""

    model: ModelConfig = ModelConfig()
    batch_size: int = 16
    length: int = 64
    learning_rate: float = 1e-4
    adam_eps: float = 1e-8
    clip_norm: float = 1000.0
    steps: int = 100_000
    seconds: float = 0.0
    min_steps: int = 1
    log_every: int = 50
    seed: int = 0


PRESETS = {
    "tiny": TrainConfig(
        model=ModelConfig(
            deterministic=64,
            latents=16,
            classes=8,
            hidden=64,
            image_depth=8,
            vector_layers=2,
            vector_width=64,
            head_layers=1,
        ),
        length=16,
        learning_rate=1e-3,
        steps=1_000,
    ),
    "small": TrainConfig(
        model=ModelConfig(
            deterministic=256,
            latents=32,
            classes=16,
            hidden=256,
            image_depth=16,
            vector_layers=3,
            vector_width=256,
        ),
        length=32,
        learning_rate=3e-4,
        steps=10_000,
    ),
    "standard": TrainConfig(),
}


def default_preset(device_type: str) -> str:
    """The largest size that the kind of device trains at an interactive pace."""
    return {"cuda": "standard", "mps": "small"}.get(device_type, "tiny")
