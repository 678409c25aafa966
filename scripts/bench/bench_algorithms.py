"""A user's algorithms, which train through autograd where the stock ones take a shortcut."""

import asyncrl


class OwnPPO(asyncrl.PPO):
    pass


class OwnSAC(asyncrl.SAC):
    pass
