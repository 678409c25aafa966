_target_: asyncrl.IQL
