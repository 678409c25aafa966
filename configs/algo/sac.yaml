_target_: asyncrl.SAC
