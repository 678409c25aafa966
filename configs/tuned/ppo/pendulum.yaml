algo:
  gamma: 0.97
  rollout: 32
  epochs: 6
  lr: 0.002
  lr_schedule: linear
model:
  activation: relu
actors:
  loops: 32
stop:
  steps: 400_000
eval:
  every: 50_000
