_target_: asyncrl.GRPO
