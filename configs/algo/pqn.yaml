_target_: asyncrl.PQN
