algo:
  gamma: 0.9
  rollout: 50
  batch_size: 800
  minibatch_size: 400
  epochs: 6
  lr: 0.002
  lr_schedule: linear
  entropy_coef: 0.01
stop:
  steps: 200_000
eval:
  every: 50_000
  episodes: 50
