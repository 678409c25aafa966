algo.lr: tag(log, interval(5e-5, 3e-3))
algo.expectile: interval(0.6, 0.95)
algo.beta: tag(log, interval(0.5, 10))
algo.tau: tag(log, interval(0.002, 0.05))
