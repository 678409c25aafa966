algo:
  learning_starts: 2000
  lr: 0.001
  lr_schedule: linear
  tau: 0.01
  policy_delay: 2
  critic_hidden: [128, 128, 128]
model:
  hidden: [128, 128]
actors:
  loops: 1
stop:
  steps: 100_000
  window: 5
eval:
  every: 20_000
  episodes: 5
