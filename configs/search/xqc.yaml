algo.lr: tag(log, interval(5e-5, 3e-3))
algo.gamma: 0.9, 0.95, 0.98, 0.99, 0.995
algo.batch_size: 64, 128, 256, 512
algo.policy_delay: 1, 2, 3
