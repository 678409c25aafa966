"""The speed of `ppo-pong` if every core did nothing but its three parts, each in plain form."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import envpool
import numpy as np
import torch
from torch import nn

from asyncrl import cpu


def seconds(call: Callable[[], Any], repeats: int) -> float:
    call()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - began) / repeats


def steps_per_second(envs: int, minibatch: int, epochs: int) -> float:
    torch.set_num_threads(1)
    layers = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    body = [part for layer in layers for part in (layer, nn.ReLU())]
    cnn = nn.Sequential(*body, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 7))
    adam, frames = torch.optim.Adam(cnn.parameters()), torch.rand(minibatch, 4, 84, 84)
    pool = envpool.make_gymnasium("Pong-v5", num_envs=envs, num_threads=1)
    pool.reset()

    def train() -> None:
        adam.zero_grad()
        cnn(frames).mean().backward()
        adam.step()

    step = seconds(lambda: pool.step(np.random.randint(6, size=envs)), 40) / envs
    infer = seconds(torch.no_grad()(lambda: cnn(frames[:envs])), 40) / envs
    return cpu.cores() / (step + infer + epochs * seconds(train, 4) / minibatch)


if __name__ == "__main__":
    print(json.dumps({"steps_per_second": steps_per_second(*map(int, sys.argv[1:]))}))
