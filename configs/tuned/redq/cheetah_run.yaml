algo:
  learning_starts: 5000
  temperature: 0.1
actors:
  spread: true
stop:
  steps: 300_000
  window: 10
eval:
  every: 50_000
  episodes: 4
