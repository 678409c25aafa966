stop:
  steps: 500_000
