"""Stable-Baselines3's PPO with all of its defaults, which trains until it is interrupted.

python peer_defaults.py ENV SEED
"""

import signal
import sys

import foreign_envs
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space

if __name__ == "__main__":
    name, seed = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs would ignore it.
    torch.set_num_threads(1)
    env = foreign_envs.make(name)
    policy = "CnnPolicy" if is_image_space(env.observation_space) else "MlpPolicy"
    PPO(policy, env, seed=int(seed)).learn(10**9)
