_target_: asyncrl.APPO
