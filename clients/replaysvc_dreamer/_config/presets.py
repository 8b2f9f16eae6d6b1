"""The named sets of settings, and each kind of device's default. Imports no torch."""

from dataclasses import replace

from replaysvc_dreamer._config.schema import Config, EnvConfig, ModelConfig, Preset


def _published(name: Preset, width: int) -> Config:
    """DreamerV3 at the size whose hidden layers have this width, from which the rest follows."""
    model = ModelConfig(
        deterministic=8 * width,
        classes=width // 16,
        hidden=width,
        image_depth=width // 16,
        vector_width=width,
    )
    return Config(preset=name, model=model)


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
)
PRESETS: dict[str, Config] = {config.preset: config for config in _ALL}


def default_preset(device_type: str) -> str:
    """The largest size that the kind of device trains at an interactive pace."""
    return {"cuda": "size12m", "mps": "size1m"}.get(device_type, "cpu")
