_target_: asyncrl.DQN
