"""A workload's speed if every core did nothing but its largest operations.

They are in bf16 if the CPU has it.

python scripts/bench/ceiling.py convolutions ENVS MINIBATCH EPOCHS
python scripts/bench/ceiling.py products BATCH
"""

import json
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.nn.functional import conv2d

from asyncrl import cpu
from asyncrl.compute.precision import cpu_has_bf16

SECONDS = 1.5
NATURE = (4, 32, 8, 4, 84), (32, 64, 4, 2, 20), (64, 64, 3, 1, 9)
"""Channels in and out, kernel, stride, and the side of the input."""
ACTOR, CRITIC = ((17, 256), (256, 256), (256, 12)), ((23, 256), (256, 256), (256, 1))

Work = Callable[[], object]


def rate(make: Callable[[], Work]) -> float:
    """Calls a second, with a copy of the work on each core at once."""

    def alone(work: Work) -> float:
        work()
        calls, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < SECONDS:
            work()
            calls += 1
        return calls / elapsed

    with ThreadPoolExecutor(cpu.cores()) as threads:
        return sum(threads.map(alone, [make() for _ in range(cpu.cores())]))


def convolutions(envs: int, minibatch: int, epochs: int) -> float:
    """Each step is acted on once and trained on in every epoch. The quicker layout counts."""

    def steps(layout: torch.memory_format) -> Work:
        layers = []
        for before, after, kernel, stride, side in NATURE:
            x = torch.rand(minibatch, before, side, side).to(memory_format=layout)
            weight = torch.rand(after, before, kernel, kernel).to(memory_format=layout)
            wanted = [weight, x] if layers else [weight]  # The frames need no gradient.
            layers.append((x, weight, stride, [each.requires_grad_() for each in wanted]))

        def work() -> None:
            for x, weight, stride, wanted in layers:
                for rows in x.detach().split(envs):
                    conv2d(rows, weight.detach(), stride=stride)
                for _ in range(epochs):
                    y = conv2d(x, weight, stride=stride)
                    torch.autograd.grad(y, wanted, y.detach())

        return work

    layouts = torch.contiguous_format, torch.channels_last
    return minibatch * max(rate(partial(steps, layout)) for layout in layouts)


def products(batch: int) -> float:
    """Those of one update of SAC on HalfCheetah, with two critics."""

    def forward(layers: tuple) -> list[tuple[int, int, int]]:
        return [(batch, before, after) for before, after in layers]

    def to_inputs(layers: tuple) -> list[tuple[int, int, int]]:
        return [(batch, after, before) for before, after in layers]

    def trained(layers: tuple) -> list[tuple[int, int, int]]:
        to_weights = [(before, batch, after) for before, after in layers]
        return forward(layers) + to_weights + to_inputs(layers[1:])

    targets = forward(ACTOR) + 2 * forward(CRITIC)
    policy = trained(ACTOR) + 2 * (forward(CRITIC) + to_inputs(CRITIC))
    shapes = targets + 2 * trained(CRITIC) + policy

    def update() -> Work:
        calls = [product(*shape) for shape in shapes]

        def work() -> None:
            for call in calls:
                call()

        return work

    return rate(update)


def product(rows: int, inner: int, columns: int) -> Work:
    """By torch's BLAS or by oneDNN, whichever is quicker. It can be by a factor of two."""
    left, right = torch.rand(rows, inner), torch.rand(inner, columns)
    calls = [partial(torch.mm, left, right, out=torch.empty(rows, columns))]
    if torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        calls.append(partial(linear, left, right.T.contiguous(), None, "none", [], ""))
    return min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=10)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.bfloat16 if cpu_has_bf16() else torch.float32)
    measure = {"convolutions": convolutions, "products": products}[sys.argv[1]]
    print(json.dumps({"steps_per_second": measure(*map(int, sys.argv[2:]))}))
