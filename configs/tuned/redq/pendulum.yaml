algo:
  gamma: 0.98
  lr: 0.002
  n_step: 3
  batch_size: 128
  updates_per_step: 10
  policy_delay: 5
model:
  hidden: [64, 64]
actors:
  loops: 1
stop:
  steps: 4000
  window: 10
eval:
  every: 5000
