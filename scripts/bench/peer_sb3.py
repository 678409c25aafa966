"""Stable-Baselines3's side of a workload. It runs in its own environment and prints one object."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from bench_envs import SlowCartPole
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

THROUGHPUT = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-3}
PONG = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "clip_range": 0.1, "ent_coef": 0.01}
FORK = {"start_method": "fork"}
# RL Baselines3 Zoo's settings for CartPole-v1, with 8 envs and 100,000 steps.
ZOO = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": lambda left: 1e-3 * left,
    "clip_range": lambda left: 0.2 * left,
}


class StopWhenSolved(BaseCallback):
    def _on_step(self) -> bool:
        return not (self.locals["dones"].any() and solved(self.model))


def solved(model: Any) -> bool:
    return len(model.ep_info_buffer) == 20 and score(model) >= 475


def score(model: Any) -> float | None:
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return statistics.fmean(returns) if returns else None


def build(workload: str, seed: int) -> PPO:
    if workload == "ppo-solve":
        env = make_vec_env("CartPole-v1", 8)
        return PPO("MlpPolicy", env, seed=seed, stats_window_size=20, **ZOO)
    if "envpool" in workload:
        from peer_sb3_envpool import pool_env  # Here, so that `ppo-solve` does not pay for it.
    if workload == "ppo-envpool":
        return PPO("MlpPolicy", pool_env("CartPole-v1", 64, seed=seed), seed=seed, **THROUGHPUT)
    if workload == "ppo-pong-envpool":
        return PPO("CnnPolicy", pool_env("Pong-v5", 16, seed=seed), seed=seed, **PONG)
    if workload == "ppo-pong":
        env = make_atari_env(
            "ale_py:PongNoFrameskip-v4", 16, seed, vec_env_cls=SubprocVecEnv, vec_env_kwargs=FORK
        )
        return PPO("CnnPolicy", VecFrameStack(env, 4), seed=seed, **PONG)
    if workload == "ppo-slow":
        processes = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": FORK}
        return PPO(
            "MlpPolicy", make_vec_env(SlowCartPole, 64, **processes), seed=seed, **THROUGHPUT
        )
    return PPO("MlpPolicy", make_vec_env("CartPole-v1", 64), seed=seed, **THROUGHPUT)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    for option in ("--steps", "--seed", "--threads"):
        parser.add_argument(option, type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model = build(arguments.workload, arguments.seed)
    began = time.perf_counter()
    model.learn(arguments.steps, StopWhenSolved() if arguments.workload == "ppo-solve" else None)
    speed = model.num_timesteps / (time.perf_counter() - began)
    model.env.close()
    print(json.dumps({"steps_per_second": speed, "return_mean": score(model)}))


if __name__ == "__main__":
    main()
