_target_: asyncrl.PPO
