id: Pong-v5
backend: envpool
