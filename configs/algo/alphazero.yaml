_target_: asyncrl.AlphaZero
