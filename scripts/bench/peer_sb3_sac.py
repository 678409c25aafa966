"""Stable-Baselines3's SAC on HalfCheetah. It runs in its own environment and prints one object."""

import argparse
import json
import statistics
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENV = "HalfCheetah-v5"


def main() -> None:
    parser = argparse.ArgumentParser()
    for option in ("--steps", "--seed", "--threads", "--learning-starts"):
        parser.add_argument(option, type=int, required=True)
    parser.add_argument("--episodes", type=int, default=0, help="to evaluate at the end")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    # Its defaults are the workload: 256x256 networks, and one update of 256 for each step.
    model = SAC(
        "MlpPolicy",
        ENV,
        learning_starts=arguments.learning_starts,
        seed=arguments.seed,
        stats_window_size=5,
    )
    began = time.perf_counter()
    model.learn(arguments.steps)
    figures = {
        "steps_per_second": model.num_timesteps / (time.perf_counter() - began),
        "return_mean": statistics.fmean(episode["r"] for episode in model.ep_info_buffer),
    }
    if arguments.episodes:
        env = make_vec_env(ENV, seed=arguments.seed + 1000)
        figures["evaluation"] = float(evaluate_policy(model, env, arguments.episodes)[0])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
