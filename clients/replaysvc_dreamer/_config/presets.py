"""The named sets of settings, and the one that each kind of device starts from. Imports no torch.

Programs name these presets, so a released one keeps its values.
"""

from dataclasses import replace

from replaysvc_dreamer._config.schema import (
    BehaviorConfig,
    Config,
    EnvConfig,
    EvaluationConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    Preset,
    ReplayConfig,
)


def _published(name: Preset, width: int) -> Config:
    """DreamerV3 at the size whose hidden layers have this width, from which the rest follows."""
    optimizer = OptimizerConfig(
        "laprop", rate=4e-5, eps=1e-20, clipping="adaptive", clip_at=0.3, warmup_updates=1000
    )
    return Config(
        preset=name,
        precision="auto",
        cuda_graph=True,
        model=ModelConfig(
            deterministic=8 * width,
            blocks=8,
            classes=width // 16,
            hidden=width,
            prior_layers=2,
            image_networks="pooled",
            image_depth=width // 16,
            vector_layers=3,
            vector_width=width,
            head_layers=3,
            reward_layers=1,
            norm="rms",
            bias=True,
            init="fan_in",
            reward_head="symexp_twohot",
            critic_head="symexp_twohot",
            action_init_scale=0.01,
        ),
        loss=LossConfig(dynamics_scale=1.0),
        behavior=BehaviorConfig(horizon=16, weighting="survival", replay_critic=0.3),
        world_optimizer=optimizer,
        actor_optimizer=optimizer,
        critic_optimizer=optimizer,
        replay=ReplayConfig(prefill=1024, pretrain=0, mode="chain", latents=True, online=True),
        evaluation=EvaluationConfig(sample=True),
    )


def _benchmark(
    name: Preset, width: int, task: str, steps: int, ratio: float, envs: int, env: EnvConfig
) -> Config:
    """DreamerV3 as its authors run it on a benchmark. `task` is one of the benchmark's."""
    config = _published(name, width)
    replay = replace(config.replay, ratio=ratio, max_steps=5_000_000)
    return replace(config, task=task, updates=0, steps=steps, envs=envs, env=env, replay=replay)


def _for_a_cpu() -> Config:
    """DreamerV3 cut down to learn small tasks in minutes, on one core."""
    config = _published("cpu", 64)
    optimizer = replace(
        config.world_optimizer,
        rate=2e-3,
        warmup_updates=50,
        schedule="linear",
        decay_updates=1_500,
        final_share=0.15,
    )
    return replace(
        config,
        updates=2_500,
        batch_size=32,
        length=8,
        envs=8,
        publish_every=10,
        checkpoint_seconds=60.0,
        model=replace(
            config.model,
            deterministic=64,
            blocks=0,
            latents=16,
            classes=4,
            prior_layers=1,
            image_networks="patches",
            image_depth=32,
            vector_layers=2,
            head_layers=2,
            norm="layer",
            reward_input="deterministic",
            reward_head="mse",
            critic_head="symlog_mse",
            action_floor=0.005,
        ),
        loss=replace(
            config.loss, image_scale=0.1, vector_scale=100.0, reward_scale=100.0, free_nats=0.1
        ),
        behavior=replace(
            config.behavior,
            starts=3,
            discount=0.99,
            discrete_entropy_scale=30.0,
            slow_critic_rate=0.1,
        ),
        world_optimizer=replace(optimizer, final_share=0.4),
        actor_optimizer=replace(optimizer, rate=5e-4),
        critic_optimizer=optimizer,
        replay=replace(config.replay, ratio=16.0, prefill=500),
        evaluation=replace(config.evaluation, every=500),
    )


_CONTROL = "dmc:walker_walk"
_NOT_STICKY = {"repeat_action_probability": 0.0, "full_action_space": False}
_ALL = (
    _for_a_cpu(),
    _published("size1m", 64),
    _published("size12m", 256),
    _published("size25m", 384),
    _published("size50m", 512),
    _published("size100m", 768),
    _published("size200m", 1024),
    _published("size400m", 1536),
    _benchmark("dmc_proprio", 64, _CONTROL, 1_100_000, 1024.0, 16, EnvConfig(action_repeat=1)),
    _benchmark(
        "dmc_vision", 1024, _CONTROL, 1_100_000, 256.0, 16, EnvConfig("pixels", action_repeat=1)
    ),
    _benchmark(
        "atari100k", 1024, "gym:ALE/Pong-v5", 110_000, 256.0, 1, EnvConfig(options=_NOT_STICKY)
    ),
    _benchmark("crafter", 1024, "crafter", 1_100_000, 512.0, 1, EnvConfig()),
    Config(
        preset="tiny",
        updates=2_000,
        length=16,
        publish_every=10,
        checkpoint_seconds=60.0,
        model=ModelConfig(
            deterministic=64,
            latents=8,
            classes=8,
            hidden=64,
            image_depth=8,
            vector_layers=2,
            vector_width=64,
            head_layers=1,
            bins=63,
        ),
        world_optimizer=OptimizerConfig(rate=1e-3, eps=1e-8, clip_at=1000.0),
        actor_optimizer=OptimizerConfig(rate=3e-4),
        critic_optimizer=OptimizerConfig(rate=3e-4),
        replay=ReplayConfig(ratio=32.0, prefill=500),
        evaluation=EvaluationConfig(every=500),
    ),
    Config(
        preset="small",
        updates=25_000,
        length=32,
        publish_every=25,
        model=ModelConfig(
            deterministic=256,
            latents=32,
            classes=16,
            hidden=256,
            image_depth=16,
            vector_layers=3,
            vector_width=256,
        ),
        world_optimizer=OptimizerConfig(rate=3e-4, eps=1e-8, clip_at=1000.0),
        actor_optimizer=OptimizerConfig(rate=1e-4),
        critic_optimizer=OptimizerConfig(rate=1e-4),
        replay=ReplayConfig(ratio=128.0),
        evaluation=EvaluationConfig(every=1000),
    ),
    Config(),
)
PRESETS: dict[str, Config] = {config.preset: config for config in _ALL}


def default_preset(device_type: str) -> str:
    """The largest size that the kind of device trains at an interactive pace."""
    return {"cuda": "size12m", "mps": "size1m"}.get(device_type, "cpu")
