algo:
  lr: 0.002
  lr_schedule: linear
  gamma: 0.995
  n_step: 16
  loss: l2
  batch_size: 64
  epsilon: 0.02
  epsilon_steps: 5000
  target_every: 100
  updates_per_step: 0.25
replay:
  prioritized: false
model:
  hidden: [64, 64]
  normalize_obs: false
actors:
  loops: 4
stop:
  steps: 50_000
eval:
  every: 25_000
