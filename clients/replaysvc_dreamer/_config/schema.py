"""The settings of a run. Imports no torch.

The defaults are DreamerV3's published recipe at the size `size12m`. A new setting also goes into
`migration.py`, with the value that runs saved before it behaved as.
"""

import dataclasses
import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

_Number = TypeVar("_Number", int, float)

Regression = Literal["symlog_mse", "symlog_abs", "huber", "mse"]
Scalar = Literal["twohot", "symexp_twohot", "symlog_mse", "symlog_abs", "huber", "mse"]
Preset = Literal[
    "cpu",
    "size1m",
    "size12m",
    "size25m",
    "size50m",
    "size100m",
    "size200m",
    "size400m",
    "dmc_proprio",
    "dmc_vision",
    "atari100k",
    "crafter",
]


def _bounded(default: _Number, low: float = 0, high: float = math.inf) -> _Number:
    return dataclasses.field(default=default, metadata={"low": low, "high": high})


@dataclass(frozen=True)
class ModelConfig:
    """The shape of the networks."""

    deterministic: int = _bounded(2048, 1)
    blocks: int = 8
    latents: int = _bounded(32, 1)
    classes: int = _bounded(16, 2)
    unimix: float = _bounded(0.01, 0, 1)
    hidden: int = _bounded(256, 1)
    prior_layers: int = _bounded(2, 1)
    image_networks: Literal["strided", "pooled", "patches"] = "pooled"
    image_depth: int = _bounded(16, 1)
    vector_layers: int = _bounded(3, 1)
    vector_width: int = _bounded(256, 1)
    head_layers: int = _bounded(3, 1)
    reward_layers: int = 1
    reward_input: Literal["state", "deterministic"] = "state"
    bins: int = _bounded(255, 2)
    norm: Literal["layer", "rms"] = "rms"
    bias: bool = True
    activation: Literal["silu", "relu", "gelu", "elu", "mish", "tanh"] = "silu"
    init: Literal["fan_average", "fan_in", "orthogonal"] = "fan_in"
    vector_head: Regression = "symlog_mse"
    reward_head: Scalar = "symexp_twohot"
    critic_head: Scalar = "symexp_twohot"
    action_head: Literal["normal", "tanh_normal", "truncated_normal"] = "normal"
    action_init_scale: float = 0.01
    action_floor: float = _bounded(0.0, 0, 1)

    @property
    def state_size(self) -> int:
        return self.deterministic + self.latents * self.classes


@dataclass(frozen=True)
class LossConfig:
    """The weights of the world model's terms, and the floor of the two KL terms."""

    dynamics_scale: float = 1.0
    representation_scale: float = 0.1
    free_nats: float = 1.0
    image_scale: float = 1.0
    vector_scale: float = 1.0
    reward_scale: float = 1.0


@dataclass(frozen=True)
class BehaviorConfig:
    """How the actor and the critic learn in imagination."""

    horizon: int = _bounded(16, 2)
    starts: int = 0
    discount: float = _bounded(0.997, 0, 1)
    return_lambda: float = _bounded(0.95, 0, 1)
    entropy: float = 3e-4
    discrete_entropy_scale: float = 1.0
    gradient: Literal["reinforce", "dynamics"] = "reinforce"
    weighting: Literal["lagged", "survival"] = "survival"
    replay_critic: float = 0.3
    slow_critic_rate: float = _bounded(0.02, 0, 1)
    return_range_rate: float = _bounded(0.01, 0, 1)


@dataclass(frozen=True)
class OptimizerConfig:
    """One optimiser, with its gradient clipping and its learning rate schedule."""

    name: Literal["adam", "adamw", "rmsprop", "sgd", "momentum", "laprop"] = "laprop"
    rate: float = 4e-5
    eps: float = 1e-20
    weight_decay: float = 0.0
    clipping: Literal["norm", "value", "adaptive", "none"] = "adaptive"
    clip_at: float = _bounded(0.3, 1e-12)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_updates: int = 1000
    decay_updates: int = 0
    final_share: float = _bounded(0.1, 0, 1)


@dataclass(frozen=True)
class ReplayConfig:
    """How the learner uses its dataset: the replay ratio, the budget and the selectors."""

    ratio: float = 512.0
    tolerance_updates: int = _bounded(16, 1)
    prefill: int = _bounded(1024, 1)
    pretrain: int = 0
    max_steps: int | None = None
    mode: Literal["stitch", "chain"] = "chain"
    latents: bool = True
    curious: float = _bounded(0.0, 0, 1)
    recent: float = _bounded(0.0, 0, 1)
    online: bool = True
    valid_fraction: float = _bounded(0.0, 0, 0.9)
    snapshots: bool = False


@dataclass(frozen=True)
class CuriousConfig:
    """The terms of Curious Replay's priority.

    The defaults are those of Curious Replay's DreamerV3.
    """

    visit_scale: float = _bounded(1e4, 1)
    visit_decay: float = _bounded(0.7, 0, 1)
    loss_exponent: float = _bounded(0.7, 0, 1)


@dataclass(frozen=True)
class EnvConfig:
    """How a task is observed, recorded and limited."""

    observe: Literal["default", "pixels", "both"] = "default"
    image_size: int = _bounded(64, 8, 4096)
    record: bool = False
    action_repeat: int = 0
    time_limit: int = 0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class EvaluationConfig:
    """How often, and on how many episodes, the policy is evaluated."""

    episodes: int = 10
    every: int = _bounded(2500, 1)
    time_limit: int = _bounded(30_000, 1)
    sample: bool = True
    render: bool = False
    max_steps: int = 100_000


@dataclass(frozen=True)
class Config:
    """One run. A number with no bounds of its own may not be negative."""

    task: str = ""
    preset: Preset = "size12m"
    seed: int = 0
    deterministic: bool = False
    updates: int = 250_000
    steps: int = 0
    seconds: float = 0.0
    batch_size: int = _bounded(16, 1)
    length: int = _bounded(64, 1)
    accumulate: int = _bounded(1, 1)
    precision: Literal["float32", "bfloat16", "float16", "auto"] = "auto"
    compile: bool = False
    cuda_graph: bool = True
    check_updates: bool = False
    min_steps: int = _bounded(1, 1)
    actors: int = _bounded(1, 1, 1024)
    envs: int = _bounded(1, 1)
    log_every: int = _bounded(100, 1)
    publish_every: int = _bounded(50, 1)
    checkpoint_seconds: float = 300.0
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    behavior: BehaviorConfig = BehaviorConfig()
    world_optimizer: OptimizerConfig = OptimizerConfig()
    actor_optimizer: OptimizerConfig = OptimizerConfig()
    critic_optimizer: OptimizerConfig = OptimizerConfig()
    replay: ReplayConfig = ReplayConfig()
    curious: CuriousConfig = CuriousConfig()
    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    evaluation: EvaluationConfig = EvaluationConfig()

    def seed_for(self, *purpose: object) -> int:
        """A seed of 31 bits, which every simulator takes, unrelated to that of another purpose."""
        digest = hashlib.blake2b(repr((self.seed, *purpose)).encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little") >> 1
