algo:
  learning_starts: 10_000
actors:
  loops: 1
stop:
  steps: 1_000_000
  window: 5
eval:
  every: 50_000
  episodes: 5
