factory: asyncrl.envs.tasks.Recall
