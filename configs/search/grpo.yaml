algo.lr: tag(log, interval(1e-5, 1e-3))
algo.group_size: 4, 8, 16
algo.temperature: interval(0.7, 1.2)
