algo:
  epochs: 4
  lr_schedule: linear
stop:
  steps: 300_000
eval:
  every: 50_000
