algo:
  gamma: 0.95
  lr: 0.001
  batch_size: 128
  noise_std: 0.2
model:
  hidden: [64, 64]
stop:
  steps: 20_000
  window: 20
