algo:
  gamma: 0.9
  lr: 0.001
  lr_schedule: linear
  n_step: 1
  batch_size: 128
  epsilon: 0.1
  epsilon_steps: 5000
replay:
  prioritized: false
model:
  hidden: [256]
stop:
  steps: 20_000
