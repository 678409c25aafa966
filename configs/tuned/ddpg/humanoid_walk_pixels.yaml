algo:
  learning_starts: 5000
  lr: 0.0001
  updates_per_step: 0.5
  n_step: 3
  tau: 0.01
  critics: 2
  target_noise: 0.2
  noise_std: 1.0
  noise_final_std: 0.1
  noise_steps: 750_000
replay:
  capacity: 200_000
actors:
  spread: true
stop:
  steps: 3_000_000
  window: 10
eval:
  every: 100_000
  episodes: 4
