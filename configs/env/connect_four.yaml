id: classic/connect_four-v3
backend: pettingzoo
