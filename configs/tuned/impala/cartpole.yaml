algo:
  lr: 0.002
  lr_schedule: linear
  entropy_coef: 0.003
stop:
  steps: 200_000
eval:
  every: 50_000
