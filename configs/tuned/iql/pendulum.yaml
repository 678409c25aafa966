algo:
  gamma: 0.95
  lr: 0.003
  lr_schedule: linear
  tau: 0.02
model:
  hidden: [64, 64]
  activation: relu
stop:
  steps: 2_500_000
