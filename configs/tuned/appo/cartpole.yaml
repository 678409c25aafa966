algo:
  lr: 0.002
  lr_schedule: linear
stop:
  steps: 150_000
eval:
  every: 50_000
