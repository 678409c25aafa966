algo:
  lr: 0.001
  lr_schedule: linear
  epsilon: 0.02
  epsilon_steps: 5000
  target_every: 50
  updates_per_step: 0.5
model:
  hidden: [128, 128]
stop:
  steps: 50_000
eval:
  every: 25_000
