algo:
  gamma: 0.95
  gae_lambda: 0.8
  rollout: 50
  batch_size: 3200
  minibatch_size: 800
  epochs: 4
  lr: 0.003
  lr_schedule: linear
  entropy_coef: 0.01
stop:
  steps: 1_000_000
eval:
  every: 200_000
  episodes: 50
