id: mpe/simple_spread-v4
backend: pettingzoo
