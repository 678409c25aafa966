factory: asyncrl.envs.tasks.BitFlip
