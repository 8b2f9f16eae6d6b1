# The networks and optimiser of DreamerV3's 2023 version, at a small size, with a REINFORCE actor.
# Use it as: replaysvc train --config examples/configs/small.yaml
preset: size12m
updates: 25000
length: 32
precision: float32
cuda_graph: false
publish_every: 25
model:
  deterministic: 256
  blocks: 0
  prior_layers: 1
  image_networks: strided
  head_layers: 2
  reward_layers: 0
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
  rate: 0.0003
  eps: 1.0e-08
  clipping: norm
  clip_at: 1000.0
  warmup_updates: 0
actor_optimizer:
  name: adam
  rate: 0.0001
  eps: 1.0e-05
  clipping: norm
  clip_at: 100.0
  warmup_updates: 0
critic_optimizer:
  name: adam
  rate: 0.0001
  eps: 1.0e-05
  clipping: norm
  clip_at: 100.0
  warmup_updates: 0
replay:
  ratio: 128.0
  prefill: 2500
  pretrain: 100
  mode: stitch
  latents: false
  online: false
evaluation:
  every: 1000
  sample: false
