_target_: asyncrl.CrossQ
