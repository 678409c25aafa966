algo.lr: tag(log, interval(5e-5, 3e-3))
algo.gamma: 0.9, 0.95, 0.98, 0.99, 0.995
algo.batch_size: 32, 64, 128, 256
algo.n_step: 1, 3, 5
algo.target_every: 10, 100, 500, 2000
algo.epsilon: tag(log, interval(0.005, 0.2))
