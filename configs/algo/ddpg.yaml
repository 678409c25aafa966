_target_: asyncrl.DDPG
