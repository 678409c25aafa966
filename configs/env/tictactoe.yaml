id: classic/tictactoe-v3
backend: pettingzoo
