algo:
  lr: 0.001
  lr_schedule: linear
model:
  hidden: [128, 128]
stop:
  steps: 100_000
eval:
  every: 25_000
