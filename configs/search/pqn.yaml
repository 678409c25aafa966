algo.lr: tag(log, interval(3e-5, 1e-2))
algo.gamma: 0.9, 0.95, 0.98, 0.99, 0.995
algo.trace_lambda: interval(0.3, 0.95)
algo.epsilon: tag(log, interval(0.005, 0.2))
algo.epochs: 1, 2, 4, 8
