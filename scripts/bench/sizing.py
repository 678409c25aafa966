"""Measures and rewrites the tables of docs/sizing.md. Leave the machine otherwise idle.

python scripts/bench/sizing.py [costs] [layout]
"""

import argparse
import asyncio
import contextlib
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from subprocess import DEVNULL
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from shell import machine

import asyncrl
from asyncrl.actors.rollout_buffer import RolloutBuffer
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.plan import Plan
from asyncrl.config.planning import make_plan
from asyncrl.data import Batch, leaves, length
from asyncrl.models.inference import Inference
from asyncrl.replay.fragments import join, unpack
from asyncrl.rpc.tasks import together
from asyncrl.training.batch_source import BatchSource
from asyncrl.training.progress import Progress

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "sizing.md"

ENVS, ROLLOUT, STEP_SECONDS = 16, 32, 0.020
"""Of one actor. Its envs are one group, so a step is one request and a fragment one message."""
PPO = f"algo=ppo algo.rollout={ROLLOUT} algo.minibatch_size=512 algo.epochs=4"
WAITING = f"{PPO} env=sizing.Waiting actors.loops={ENVS} actors.groups=1 device=cpu"
MODELS = {"vectors": "", "pixels": "env.kwargs.pixels=true model.hidden=[] learners.threads=1"}
SIZES = 100, 1000
CHECKS = [(8, 1), (32, 1), (32, 2), (32, 0)]
"""Actors and model servers."""
QUEUED = 16

CARTPOLE = f"{PPO} algo.batch_size=2048 env.id=CartPole-v1 actors.loops=64"
HALVED = "actors.processes=2 actors.loops=32"
LAYOUTS = {
    "ppo-cartpole": (CARTPOLE, [HALVED, "inference=server"]),
    "ppo-envpool": (
        f"{CARTPOLE} env.backend=envpool",
        ["actors.groups=2 env.kwargs.num_threads=2", HALVED, "learners.threads=2"],
    ),
    "sac-cheetah": (
        "algo=sac env=halfcheetah algo.learning_starts=32 eval.every=null",
        ["learners.threads=1", "learners.threads=2", "inference=server"],
    ),
}
LAYOUT_SECONDS, LAYOUT_REPEATS = 3, 9

Costs = dict[str, Any]
"""CPU seconds. Those of a message are a pair: when it comes alone, and when it is queued."""


class Waiting(VectorEnv):
    """Envs that cost a wait and no CPU, so that many actors fit on a few cores."""

    def __init__(self, num_envs: int, pixels: bool = False) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        space = Box(0, 255, (4, 84, 84), np.uint8) if pixels else Box(0, 255, (4,))
        self.single_observation_space, self.single_action_space = space, Discrete(2)
        self._obs = np.stack([space.sample() for _ in range(num_envs)])

    def reset(self, **_: Any) -> tuple:
        return self._obs, {}

    def step(self, actions: np.ndarray) -> tuple:
        time.sleep(STEP_SECONDS)
        never = np.zeros(self.num_envs, bool)
        return self._obs, actions.astype(float), never, never, {}


class Timed(asyncrl.Remote):
    @asyncrl.remote
    async def cpu(self) -> float:
        return time.process_time()


class Server(asyncrl.ModelServer, Timed):
    """A model server without its forward pass."""

    class Constant(Inference):
        def __call__(self, inputs: Any) -> Any:
            zeros = np.zeros(length(inputs), np.int64)
            return dict.fromkeys(["action", "log_prob", "env_action", "version"], zeros)

    def __init__(self, plan: Plan, learner: Any) -> None:
        super().__init__(plan.spec.model, learner, "cpu", 1, 0)
        self._inference = self.Constant(self._inference.model)


class Desk(BatchSource, Timed):
    """A learner without its update."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(SimpleNamespace(plan=plan, progress=Progress()))
        self._weights = dict(plan.spec.model.build().state_dict())

    async def main(self) -> None:
        while True:
            await self.take()
            await self.advance()

    @asyncrl.remote
    async def weights(self, have: int, policy: str) -> Any:
        if have >= 0:
            await asyncio.Event().wait()
        return 0, self._weights


def cost_of(work: Callable[[], Any]) -> float:
    work()
    count, began = 0, time.thread_time()
    while (spent := time.thread_time() - began) < 0.5:
        work()
        count += 1
    return spent / count


async def cost_of_call(part: Any, call: Callable[[], Awaitable[Any]], callers: int) -> float:
    async def caller() -> int:
        count = 0
        while count < 2 or time.perf_counter() < end:
            await call()
            count += 1
        return count

    await call()
    began, end = await part.cpu(), time.perf_counter() + 0.7
    count = sum(await together(*(caller() for _ in range(callers))))
    return (await part.cpu() - began) / count


async def measure_costs(plan: Plan, server: Any, desk: Any) -> Costs:
    torch.set_num_threads(1)
    model_spec, who = plan.spec.model, ("actor", "token")
    inputs = {"obs": Waiting(ENVS, plan.sees_images).reset()[0]}
    inference = Inference(model_spec.build())
    table = RolloutBuffer(model_spec.spaces, ROLLOUT, range(ENVS), vector=True, off_policy=False)
    outputs = {key: x for key, x in inference(inputs).items() if key != "env_action"}
    for t in range(ROLLOUT):
        table.record(t, slice(None), inputs, dict(outputs))
    table.steps["valid"][:] = True
    steps = table.remove(list(range(ENVS)))
    batch = Batch(join(unpack(steps, [(0, [])])))
    batch = batch if plan.sees_images else batch.map(lambda x: np.concatenate([x] * 8, 1))
    learner = plan.algorithm(model_spec.build(), plan.config.algo)

    async def fragment() -> None:
        ticket, _ = await desk.source("admit", 1, *who)
        await desk.source("put", steps, [(ticket, [])], {}, {}, *who)

    await desk.source("enter", *who)
    calls = {
        "request": (server, lambda: server.act(inputs)),
        "fragment": (desk, fragment),
        "weights": (desk, lambda: desk.weights(-1, "")),
    }
    costs: Costs = {}
    for name, call in calls.items():
        costs[name] = [await cost_of_call(*call, callers) for callers in (1, QUEUED)]
    costs["forward"] = cost_of(lambda: inference(inputs))
    costs["update"] = cost_of(lambda: learner.update(batch)) / batch.reward.size
    sent = {"request": inputs, "fragment": steps, "weights": inference.model.state_dict()}
    costs["bytes"] = {key: sum(x.nbytes for _, x in leaves(nest)) for key, nest in sent.items()}
    return costs


def costs_of(model: str) -> Costs:
    (trial,) = overrides.parse(f"{WAITING} {model} algo.max_lag={QUEUED}".split())
    plan, program = make_plan(Composer().compose(trial)), asyncrl.Program()
    desk = program.serve("desk", Desk, plan)
    program.spawn("caller", measure_costs, plan, program.serve("server", Server, plan, desk), desk)
    return program.run("local")["caller"][0]


def demand(costs: Costs, queued: bool) -> dict[str, float]:
    """CPU seconds that each stage spends on one step of one actor."""
    request, fragment, weights = (costs[x][queued] for x in ("request", "fragment", "weights"))
    return {
        "model server, messages": request,
        "model server, forward passes": costs["forward"],
        "learner, fragments": fragment / ROLLOUT,
        "learner, weights for local inference": weights / ROLLOUT,
        "learner, updates": costs["update"] * ENVS,
    }


def by_part(stages: dict[str, float], servers: int) -> dict[str, float]:
    request, forward, fragments, weights, updates = stages.values()
    return {
        "model servers": (request + forward) * bool(servers),
        "learner, messages": fragments + weights * (not servers),
        "learner, updates": updates,
    }


def start(line: str, folder: str) -> psutil.Popen:
    command = [sys.executable, "-m", "asyncrl", "train", *line.split(), f"run.dir={folder}"]
    return psutil.Popen(command, cwd=HERE, stdout=DEVNULL)


def finish(run: psutil.Popen) -> None:
    if run.wait():
        raise SystemExit(f"A run failed: {' '.join(run.args)}")


def cpu_by_part(parts: list[psutil.Process]) -> np.ndarray:
    """In the order of `by_part`. Messages take a learner's event loop and ZeroMQ's threads."""
    seconds = np.zeros(3)
    for part in parts:
        for thread in part.threads():
            name = Path(f"/proc/{part.pid}/task/{thread.id}/comm").read_text()
            messages = thread.id == part.pid or name.startswith("ZMQ")
            index = 0 if part.name() != "learner" else 1 if messages else 2
            seconds[index] += thread.user_time + thread.system_time
    return seconds


def measure_run(actors: int, servers: int) -> tuple[np.ndarray, float]:
    """CPU seconds for one step of one actor, and steps per second, over a run's middle batches."""
    size, marks = actors * ENVS * ROLLOUT, []
    inference = f"inference=server model_servers={servers}" if servers else "inference=local"
    line = f"{WAITING} {inference} actors.processes={actors} algo.batch_size={size}"
    with tempfile.TemporaryDirectory() as folder:
        run = start(f"{line} stop.steps={11 * size} run.log_seconds=0", folder)
        for count in (2, 9):
            rows: list[str] = []
            while len(rows) < count and run.poll() is None:
                time.sleep(0.02)
                with contextlib.suppress(FileNotFoundError):
                    rows = Path(folder, "metrics.jsonl").read_text().split("\n")[:-1]
            if run.poll() is None:
                parts = [x for x in run.children(True) if x.name().startswith(("learn", "model"))]
                row = json.loads(rows[-1])
                marks.append([row["env_steps"], row["seconds"], *cpu_by_part(parts)])
        finish(run)
    steps, seconds, *cpu = np.subtract(marks[1], marks[0])
    return np.array(cpu) / steps * ENVS, steps / seconds


def speed_of(line: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        finish(start(f"{line} stop.steps=null stop.seconds={LAYOUT_SECONDS}", folder))
        return json.loads(Path(folder, "summary.json").read_text())["steps_per_second"]


def costs_table(costs: dict[str, Costs]) -> str:
    labels = {
        "request": f"model server: a request for {ENVS} actions",
        "fragment": f"learner: admitting and taking in a fragment of {ENVS * ROLLOUT} steps",
        "weights": "learner: sending the weights once",
    }
    rows = [["work", "model", "KB", "CPU µs, alone", "CPU µs, queued"]]
    for model, own in costs.items():
        for key, label in labels.items():
            figures = [f"{x * 1e6:,.0f}" for x in own[key]]
            rows.append([label, model, f"{own['bytes'][key] / 1e3:,.1f}", *figures])
        rows.append([f"a forward pass of {ENVS}", model, "", f"{own['forward'] * 1e6:,.0f}", ""])
        rows.append(["training on one step", model, "", f"{own['update'] * 1e6:,.1f}", ""])
    return table(rows, words=2)


def predicted_table(costs: Costs) -> str:
    alone, queued = demand(costs, False), demand(costs, True)
    rows = [["stage", "actors that fill a core", *(f"cores for {n:,} actors" for n in SIZES)]]
    for stage in alone:
        pair = alone[stage], queued[stage]
        cores = [span([n * x / STEP_SECONDS for x in pair], ",.2f") for n in SIZES]
        rows.append([stage, span([STEP_SECONDS / x for x in pair], ",.1f"), *cores])
    lines = []
    for n in SIZES:
        parts = by_part(alone, servers=1), by_part(queued, servers=1)
        needs = "; ".join(
            f"{part} {span([n * x[part] / STEP_SECONDS for x in parts], ',.1f')}"
            for part in sorted(parts[0], key=parts[0].__getitem__, reverse=True)
        )
        size = costs["bytes"]
        traffic = n * (size["request"] + size["fragment"] / ROLLOUT) / STEP_SECONDS / 1e6
        lines.append(
            f"- Predicted for {n:,} actors with model servers, at {n * ENVS / STEP_SECONDS:,.0f} "
            f"steps/s and {traffic:,.0f} MB/s. Cores needed, the tightest first: {needs}."
        )
    return "\n".join([table(rows), "", *lines])


def check_table(costs: Costs) -> str:
    rows = [["run", "part", "predicted CPU s", "measured CPU s"]]
    for actors, servers in CHECKS:
        measured, speed = measure_run(actors, servers)
        inference = f"`model_servers={servers}`" if servers else "`inference=local`"
        run = f"{actors} actors, {inference}, {speed:,.0f} steps/s"
        alone, queued = (by_part(demand(costs, x), servers) for x in (False, True))
        for part, found in zip(alone, measured, strict=True):
            if alone[part]:
                predicted = span([x[part] * 1e6 / ENVS for x in (alone, queued)], ".1f")
                rows.append([run, part, predicted, f"{found * 1e6 / ENVS:.1f}"])
                run = ""
    return table(rows, words=2)


def layout_table() -> str:
    rows = [["workload", "layout", "steps/s", "range", "share of the best"]]
    for name, (line, others) in LAYOUTS.items():
        speeds: dict[str, list[float]] = {layout: [] for layout in ["", *others]}
        for _ in range(LAYOUT_REPEATS):  # They alternate, so that drift hits them alike.
            for layout, each in speeds.items():
                each.append(speed_of(f"{line} {layout}"))
        best = max(map(statistics.fmean, speeds.values()))
        for layout, each in speeds.items():
            names = ["", f"`{layout}`"] if layout else [name, "default"]
            mean = statistics.fmean(each)
            rows.append([*names, f"{mean:,.0f}", span(each, ",.0f"), f"{mean / best:.0%}"])
    return table(rows, words=2)


def span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(f"{x:{form}}" for x in (min(values), max(values))))


def table(rows: list[list[str]], words: int = 1) -> str:
    rule = ["---"] * words + ["---:"] * (len(rows[0]) - words)
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def write(name: str, text: str, measured: bool = True) -> None:
    """Between `<!-- NAME -->` and `<!-- end -->`."""
    if measured:
        text += f"\n\nMeasured on: {machine()}."
    print(text, end="\n\n", flush=True)
    marked = f"<!-- {name} -->\n\n{text}\n\n<!-- end -->"
    PAGE.write_text(re.sub(f"(?s)<!-- {name} -->.*?<!-- end -->", marked, PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="costs or layout; both if none")
    parts = set(parser.parse_args().parts or ["costs", "layout"])
    if unknown := parts - {"costs", "layout"}:
        parser.error(f"unknown part {min(unknown)}; choose from costs, layout")
    if "costs" in parts:
        costs = {name: costs_of(model) for name, model in MODELS.items()}
        write("costs", costs_table(costs))
        for name, own in costs.items():
            write(name, predicted_table(own), measured=False)
        write("check", check_table(costs["vectors"]))
    if "layout" in parts:
        write("layout", layout_table())


if __name__ == "__main__":
    main()
