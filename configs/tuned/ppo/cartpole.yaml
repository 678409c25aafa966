algo:
  rollout: 32
  batch_size: 512
  epochs: 4
  lr: 0.002
  lr_schedule: linear
stop:
  steps: 100_000
eval:
  every: 50_000
