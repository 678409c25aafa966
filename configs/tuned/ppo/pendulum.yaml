algo:
  gamma: 0.95
  epochs: 6
  lr: 0.002
  lr_schedule: linear
stop:
  steps: 300_000
eval:
  every: 50_000
