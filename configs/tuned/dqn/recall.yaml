algo:
  lr: 0.002
  lr_schedule: linear
  batch_size: 16
  updates_per_step: 0.0625
  target_every: 20
  epsilon_steps: 5000
replay:
  prioritized: false
model:
  hidden: [32]
stop:
  steps: 15_000
