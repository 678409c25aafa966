_target_: asyncrl.TD3BC
