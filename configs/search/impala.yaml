algo.lr: tag(log, interval(3e-5, 1e-2))
algo.gamma: 0.9, 0.95, 0.98, 0.99, 0.995
algo.trace_lambda: 0.8, 0.9, 0.95, 1.0
algo.entropy_coef: tag(log, interval(1e-4, 0.03))
algo.value_coef: interval(0.25, 1.0)
