algo.lr: tag(log, interval(5e-5, 3e-3))
algo.alpha: tag(log, interval(0.5, 10))
algo.target_noise: interval(0.05, 0.4)
algo.tau: tag(log, interval(0.002, 0.05))
