algo.lr: tag(log, interval(1e-4, 3e-3))
algo.simulations: 16, 32, 64, 128
algo.trace_lambda: interval(0.5, 1)
algo.updates_per_step: tag(log, interval(0.02, 0.25))
