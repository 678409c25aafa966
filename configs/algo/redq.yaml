_target_: asyncrl.REDQ
