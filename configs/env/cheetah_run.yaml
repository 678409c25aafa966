id: cheetah-run
backend: dm_control
