# For an algorithm with no file of its own or of a nearer base class.
algo.lr: tag(log, interval(3e-5, 1e-2))
algo.gamma: 0.9, 0.95, 0.98, 0.99, 0.995
