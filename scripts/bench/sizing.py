"""Measures and rewrites the table and plot of docs/sizing.md. Leave the machine otherwise idle."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from matplotlib.figure import Figure
from report import fill
from shell import ROOT, machine
from tables import table

import asyncrl
from asyncrl.actors.model_server import ActRequest
from asyncrl.actors.publication import Publication, Subscription
from asyncrl.actors.rollout_buffer import RolloutBuffer
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.plan import Plan
from asyncrl.data import Batch, length
from asyncrl.families.collector import Collector
from asyncrl.families.source import Setup
from asyncrl.models.inference import Acting, Inference
from asyncrl.planning.planner import make_plan
from asyncrl.records import Label, Sender, Shipment
from asyncrl.replay.fragments import FragmentFormat
from asyncrl.rpc.tasks import together

PAGE = ROOT / "docs" / "sizing.md"

ENVS, ROLLOUT, STEP_SECONDS = 16, 32, 0.020
"""Of one actor. Its envs are one group, so a step is one request and a fragment one message."""
PPO = f"algo=ppo algo.rollout={ROLLOUT} algo.minibatch_size=512 algo.epochs=4"
WAITING = (
    f"{PPO} env=sizing.Waiting actors.loops={ENVS} actors.groups=1 device=cpu repeatable=false"
)
MODELS = {"vectors": "", "pixels": "env.kwargs.pixels=true model.hidden=[] learners.threads=1"}
QUEUED = 16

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
        def act(self, inputs: Any, *_: Any) -> Any:
            zeros = np.zeros(length(inputs), np.int64)
            return dict.fromkeys(["action", "log_prob", "env_action", "version"], zeros)

    def __init__(self, plan: Plan, learner: Any) -> None:
        super().__init__(plan.spec.model, learner, Acting(), 1, 0)
        self._inference = self.Constant(self._inference.model)


class Desk(Collector, Timed):
    """A learner without its update."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(Setup(plan, ROOT, 0, 0, 0, None), FragmentFormat())
        self._weights = dict(plan.spec.model.build().state_dict())

    async def main(self) -> None:
        while True:
            await self.take()
            await self.advance()

    @asyncrl.remote
    async def publication(self, wanted: Subscription) -> Publication:
        if wanted.version >= 0:
            await asyncio.Event().wait()
        return Publication(0, 0, dict.fromkeys(wanted.policies, self._weights), {}, [])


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
    model_spec, who = plan.spec.model, Sender("actor", "token")
    inputs = {"obs": Waiting(ENVS, plan.sees_images).reset()[0]}
    inference = Inference(model_spec.build())
    buffer = RolloutBuffer(model_spec.spaces, ROLLOUT, range(ENVS), vector=True, off_policy=False)
    outputs = {key: x for key, x in inference.act(inputs).items() if key != "env_action"}
    for t in range(ROLLOUT):
        buffer.record(t, slice(None), inputs, dict(outputs))
    buffer.steps["valid"][:] = True
    steps = buffer.remove(list(range(ENVS)))
    fragments = FragmentFormat().unpack(Shipment(steps, [Label(0, 0, [])], {}, {}))
    batch = Batch(FragmentFormat().join(fragments).batches["default"])
    batch = batch if plan.sees_images else batch.map(lambda x: np.concatenate([x] * 8, 1))
    learner = plan.algorithm(model_spec.build(), plan.config.algo)

    async def fragment() -> None:
        [[ticket]] = await desk.collector("admit", who, [0])
        await desk.collector("put", who, Shipment(steps, [Label(0, ticket.version, [])], {}, {}))

    await desk.collector("enter", who)
    calls = {
        "request": (server, lambda: server.act(ActRequest(inputs, None, np.arange(ENVS)))),
        "fragment": (desk, fragment),
        "weights": (desk, lambda: desk.publication(Subscription(-1, ["default"]))),
    }
    costs: Costs = {}
    for name, call in calls.items():
        costs[name] = [await cost_of_call(*call, callers) for callers in (1, QUEUED)]
    costs["forward"] = cost_of(lambda: inference.act(inputs))
    costs["update"] = cost_of(lambda: learner.update(batch)) / batch.reward.size
    return costs


def costs_of(model: str) -> Costs:
    (trial,) = overrides.parse(f"{WAITING} {MODELS[model]} algo.max_lag={QUEUED}".split())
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


def main() -> None:
    actors = {}
    for model in MODELS:
        costs = costs_of(model)
        alone, queued = demand(costs, False), demand(costs, True)
        actors[model] = {x: sorted(STEP_SECONDS / y[x] for y in (alone, queued)) for x in alone}
    stages = list(actors["vectors"])
    rows = [[stage, *(span(each[stage]) for each in actors.values())] for stage in stages]
    fill(PAGE, actors=f"{table(['work', *MODELS], rows)}\n\nMeasured on: {machine()}.")
    axes = Figure(figsize=(8, 3), layout="constrained").subplots()
    for offset, (model, each) in zip((-0.2, 0.2), actors.items(), strict=True):
        places = np.arange(len(stages)) + offset
        axes.barh(places, [low for low, _ in each.values()], 0.4, label=model, log=True)
    axes.set_yticks(range(len(stages)), stages)
    axes.set(xlabel="actors that fill one core", ylim=(len(stages) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    axes.figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{x:,.{int(x < 10)}f}" for x in values))


if __name__ == "__main__":
    main()
