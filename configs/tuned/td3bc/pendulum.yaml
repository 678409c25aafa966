algo:
  gamma: 0.98
  lr: 0.001
  lr_schedule: linear
  tau: 0.02
model:
  hidden: [64, 64]
  activation: relu
stop:
  steps: 2_500_000
