algo:
  lr: 0.0002
  batch_size: 32
  learning_starts: 10_000
  target_every: 500
  epsilon: 0.4
  epsilon_spread: 7
  epsilon_steps: 50_000
model:
  hidden: []
replay:
  capacity: 500_000
actors:
  spread: true
stop:
  steps: 2_000_000
  window: 20
eval:
  every: 250_000
  episodes: 8
