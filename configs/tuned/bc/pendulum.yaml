model:
  hidden: [64, 64]
  activation: relu
stop:
  steps: 2_500_000
