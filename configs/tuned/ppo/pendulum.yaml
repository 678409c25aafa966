algo:
  gamma: 0.97
  # A whole episode. All envs are at the same point of theirs, so with less a batch would hold only
  # the balancing, and the swing-up would be forgotten.
  rollout: 200
  batch_size: 3200
  minibatch_size: 400
  lr: 0.002
  lr_schedule: linear
  entropy_coef: 0.003
model:
  activation: relu
  log_std: -0.5
stop:
  steps: 400_000
eval:
  every: 50_000
