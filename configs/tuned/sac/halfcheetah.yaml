algo:
  learning_starts: 5000
  lr: 0.001
  lr_schedule: linear
  gamma: 0.98
  tau: 0.01
  critic_layer_norm: true  # It bounds the values of poses that the critics have hardly seen.
actors:
  loops: 1
stop:
  steps: 1_000_000
  window: 5
eval:
  every: 50_000
  episodes: 5
