_target_: asyncrl.BC
