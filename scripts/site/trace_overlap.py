"""Traces a short run, and draws when its envs, model server and learner work.

python scripts/site/trace_overlap.py docs/overlap.png
"""

import contextlib
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import Env
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import asyncrl

LOOPS, GROUPS = 8, 2
CLOSE_UP = 6  # Forward passes.

Spans = dict[str, list[tuple[float, float, str]]]


class Simulator(CartPoleEnv):
    """It blocks without using a core, so two cores can run all three parts at once."""

    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def marked(index: int) -> Env:
    """Its observations end with its group's number, which tells the server's passes apart."""
    group, space = np.float32(index * GROUPS // LOOPS), Box(-np.inf, np.inf, (5,))
    return TransformObservation(Simulator(), lambda obs: np.append(obs, group), space)


def trace(folder: Path) -> Spans:
    """The start, end and colour of each piece of work, by who did it, on one shared clock."""

    @contextlib.contextmanager
    def span(who: str, colour: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        line = f"{who},{began},{time.monotonic()},{colour}\n"
        with (folder / "spans.csv").open("a") as file:
            file.write(line)

    class TracedLoop(asyncrl.Loop):
        async def step(self, action):
            with span(f"Loop {self.index}", f"C{self.index * GROUPS // LOOPS}"):
                return await super().step(action)

    class TracedPPO(asyncrl.PPO):
        class Model(asyncrl.ActorCritic):
            def act(self, inputs, *args):
                with span("model server", f"C{int(inputs.obs[0, -1])}"):
                    return super().act(inputs, *args)

        def update(self, *args):
            with span("learner", "C2"):
                return super().update(*args)

    asyncrl.train(
        TracedPPO,
        env=marked,
        loop=TracedLoop,
        inference="server",
        actors={"loops": LOOPS, "groups": GROUPS},
        algo={"rollout": 16, "batch_size": 128, "minibatch_size": 64, "epochs": 5},
        model={"hidden": [2048, 1024]},
        learners={"threads": 1},
        stop={"steps": 8 * 128},
        run={"dir": folder / "run"},
    )
    spans: Spans = defaultdict(list)
    for line in (folder / "spans.csv").read_text().splitlines():
        who, began, ended, colour = line.split(",")
        spans[who].append((float(began), float(ended), colour))
    return spans


def draw(axes: Axes, rows: Spans, start: float, end: float) -> None:
    for y, spans in enumerate(rows.values()):
        shown = [(a, b, colour) for a, b, colour in spans if b > start and a < end]
        bars = [(1e3 * (a - start), 1e3 * (b - a)) for a, b, _ in shown]
        colours = [colour for *_, colour in shown]
        axes.broken_barh(bars, (y - 0.4, 0.8), facecolor=colours, linewidth=0, snap=False)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(0, 1e3 * (end - start)), ylim=(len(rows) - 0.4, -0.6), xlabel="milliseconds")


def main(output: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        spans = trace(Path(folder))
    loops = {f"Loop {i}": spans[f"Loop {i}"] for i in range(LOOPS)}
    others = {who: spans[who] for who in ("model server", "learner")}
    updates = spans["learner"][2:6]
    start, end = updates[0][0] - 0.05, updates[-1][1] + 0.05
    stretches = []
    for first, last, _ in updates:
        passes = [began for began, *_ in spans["model server"] if first < began < last]
        stretches += zip(passes, passes[CLOSE_UP:], strict=False)
    close = min(stretches, key=lambda x: x[1] - x[0])  # The least disturbed by other programs.

    figure = Figure(figsize=(8, 5), layout="constrained")
    wide, near = figure.subplots(2, height_ratios=[1, 2.6])
    draw(wide, {"all Loops": [x for each in loops.values() for x in each]} | others, start, end)
    wide.axvspan(*(1e3 * (x - start) for x in close), fill=False)
    wide.set_title("Env steps, forward passes and updates over four batches")
    draw(near, loops | others, *close)
    near.set_title("The boxed part")
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
