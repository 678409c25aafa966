_target_: asyncrl.XQC
