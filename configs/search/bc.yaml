algo.lr: tag(log, interval(3e-5, 1e-2))
algo.batch_size: 64, 128, 256, 512
