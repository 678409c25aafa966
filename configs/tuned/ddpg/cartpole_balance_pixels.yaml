algo:
  gamma: 0.96
  lr: 0.0005
  batch_size: 64
  n_step: 3
  tau: 0.02
  critics: 2
  target_noise: 0.2
  shift: 2
  noise_std: 0.5
  noise_final_std: 0.1
  noise_steps: 10_000
actors:
  spread: true
stop:
  steps: 15_000
  window: 10
eval:
  every: 2500
  episodes: 4
