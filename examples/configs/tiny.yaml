# The networks and optimiser of DreamerV3's 2023 version, at a tiny size, with a REINFORCE actor.
# Use it as: replaysvc train --config examples/configs/tiny.yaml
preset: size12m
updates: 2000
length: 16
precision: float32
cuda_graph: false
publish_every: 10
checkpoint_seconds: 60.0
model:
  deterministic: 64
  blocks: 0
  latents: 8
  classes: 8
  hidden: 64
  prior_layers: 1
  image_networks: strided
  image_depth: 8
  vector_layers: 2
  vector_width: 64
  head_layers: 1
  reward_layers: 0
  bins: 63
  norm: layer
  bias: false
  init: fan_average
  reward_head: twohot
  critic_head: twohot
  action_init_scale: 1.0
loss:
  dynamics_scale: 0.5
behavior:
  horizon: 15
  weighting: lagged
  replay_critic: 0.0
world_optimizer:
  name: adam
  rate: 0.001
  eps: 1.0e-08
  clipping: norm
  clip_at: 1000.0
  warmup_updates: 0
actor_optimizer:
  name: adam
  rate: 0.0003
  eps: 1.0e-05
  clipping: norm
  clip_at: 100.0
  warmup_updates: 0
critic_optimizer:
  name: adam
  rate: 0.0003
  eps: 1.0e-05
  clipping: norm
  clip_at: 100.0
  warmup_updates: 0
replay:
  ratio: 32.0
  prefill: 500
  pretrain: 100
  mode: stitch
  latents: false
  online: false
evaluation:
  every: 500
  sample: false
