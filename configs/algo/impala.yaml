_target_: asyncrl.IMPALA
