id: Breakout-v5
backend: envpool
