_target_: asyncrl.TQC
