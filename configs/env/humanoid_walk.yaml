id: humanoid-walk
backend: dm_control
