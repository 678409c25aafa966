algo:
  gamma: 0.98
  lr: 0.002
  n_step: 3
  batch_size: 128
model:
  hidden: [64, 64]
actors:
  loops: 1
stop:
  steps: 20_000
  window: 10
eval:
  every: 5000
