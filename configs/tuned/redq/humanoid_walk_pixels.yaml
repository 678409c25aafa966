algo:
  learning_starts: 5000
  lr: 0.0001
  updates_per_step: 2
  policy_delay: 2
  n_step: 3
  tau: 0.01
  temperature: 0.1
replay:
  capacity: 200_000
actors:
  spread: true
stop:
  steps: 900_000
  window: 10
eval:
  every: 50_000
  episodes: 4
