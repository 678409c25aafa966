algo:
  lr: 0.001
  lr_schedule: linear
  trace_lambda: 0.95
  epsilon_steps: 40_000
stop:
  steps: 200_000
eval:
  every: 50_000
