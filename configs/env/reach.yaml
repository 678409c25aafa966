factory: asyncrl.envs.tasks.Reach
