algo:
  rollout: 64
  batch_size: 1024
  epochs: 4
  lr: 0.0005
  lr_schedule: linear
  entropy_coef: 0.01
  normalize_reward: false
model:
  hidden: []
actors:
  spread: true
stop:
  steps: 10_000_000
  window: 20
eval:
  every: 500_000
  episodes: 8
