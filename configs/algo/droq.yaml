_target_: asyncrl.SAC
critic_dropout: 0.01
critic_layer_norm: true
updates_per_step: 20
policy_delay: 20
train_every: 8
