algo:
  rollout: 128
  batch_size: 2048
  lr: 0.0005
  lr_schedule: linear
model:
  log_std: -1.0
actors:
  spread: true
stop:
  steps: 1_000_000
  window: 20
eval:
  every: 100_000
  episodes: 5
