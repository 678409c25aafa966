"""`asyncrl check`: plays an env at random, with the checks of training and some more."""

import asyncio
import contextlib
import dataclasses
import random
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import uvloop
from gymnasium.spaces import Box, Text
from gymnasium.utils.env_checker import data_equivalence

from asyncrl import seeds
from asyncrl.config.plan import Plan
from asyncrl.data import Step, leaves, map_nest, stack
from asyncrl.envs import masks
from asyncrl.errors import ConfigError, EnvError
from asyncrl.families import family_of
from asyncrl.launch.part import failed
from asyncrl.models import Model
from asyncrl.models.generator import Turn
from asyncrl.models.inference import Inference
from asyncrl.models.observations import image_axes
from asyncrl.planning.planner import make_plan
from asyncrl.records import Episode
from asyncrl.settings import Target
from asyncrl.spaces import as_nest, in_use

_MOST_SECONDS = 10.0
_REPLAYED_STEPS = 20
_REPLIES = "", "42", "I do not know.", '{"name": "', "-1.5e3\n\n\N{SNOWMAN}"


class Verdict(NamedTuple):
    plan: Plan
    breaches: list[str]
    """What would end a training run."""
    warnings: list[str]
    facts: list[str]


class _Random(Model):
    """A uniform choice among legal actions, and a wide Gaussian for a Box."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.head = self.make_policy_head(1)

    def act(self, inputs: Any, deterministic: bool) -> dict[str, Any]:
        nothing = self.returns.count.new_zeros((*self.preprocess.leading(inputs.obs), 1)).float()
        return {"action": self.head(nothing, inputs.get(masks.KEY)).sample()}


class _Babbler:
    """Takes the place of a language model, which would be slow."""

    async def reply(self, *_: Any) -> Turn:
        return Turn([], [0], [0.0], _REPLIES[int(torch.randint(len(_REPLIES), ()))], False)


@dataclasses.dataclass
class _Trace:
    steps: int = 0
    env_seconds: float = 0.0
    masked: bool = False
    opening: list[Any] = dataclasses.field(default_factory=list)
    episodes: list[Episode] = dataclasses.field(default_factory=list)
    outside: dict[str, str] = dataclasses.field(default_factory=dict)


def check(values: Mapping[str, Any], steps: int = 5000) -> Verdict:
    plan = make_plan(values, for_training=False)
    try:
        with contextlib.chdir(Path.cwd()):
            lengths = steps, _REPLAYED_STEPS * plan.width
            trace, again = (uvloop.run(_play(plan, n)) for n in lengths)
    except (EnvError, ConfigError) as error:
        return Verdict(plan, [str(error)], [], [])
    except Exception as error:
        return Verdict(plan, [str(failed("The env", error))], [], [])
    warnings = [*plan.spec.source.notes, *trace.outside.values()]
    pairs = zip(trace.opening, again.opening, strict=False)
    if not all(data_equivalence(*pair, exact=True) for pair in pairs):
        warnings.append(
            "One seed gave two different episodes, so runs cannot be repeated. In reset, call "
            "super().reset(seed=seed), and draw from self.np_random."
        )
    facts = [f"{trace.steps / trace.env_seconds:,.0f} steps/s in one process, for the env alone"]
    parts = leaves(as_nest(plan.spec.model.spaces.observation), "obs")
    facts += [f"{path} is read as an image" for path, space in parts if image_axes(space)]
    if trace.episodes:
        score, length = stack([episode[:2] for episode in trace.episodes])
        facts.append(
            f"{len(score)} random episodes: mean return {score.mean():,.5g}, "
            f"mean length {length.mean():,.5g}"
        )
    else:
        warnings.append(
            f"No episode ended in {trace.steps:,} steps, so there may be no return to report. "
            "If episodes are endless, set env.max_steps."
        )
    return Verdict(plan, [], warnings, facts + ["has action masks"] * trace.masked)


def _pair(first: Any, second: Any) -> list[Any]:
    return [first, second]


async def _play(plan: Plan, steps: int) -> _Trace:
    source, trace = plan.spec.source, _Trace()
    plain: Any = {"cls": _Random, "state_size": 0, "algo": None}
    models = {
        policy: model_spec._replace(**plain) for policy, model_spec in plan.spec.models.items()
    }
    runner_class = family_of(plan.algorithm).runner(source)
    stock = Target(runner_class.loop_class, {})
    spec = dataclasses.replace(plan.spec, models=models, loop=stock, timeout=None)
    seeds.seed_globals(0)
    inferences = {
        policy: _Babbler() if source.text else Inference(x.build()) for policy, x in models.items()
    }
    runner = runner_class(spec, range(0, plan.width, plan.width), inferences, training=True)
    # Only the actions repeat. An env that draws from a global generator must not pass as seeded.
    np.random.seed()
    random.seed()
    try:
        await runner.open(seed=0)
        (loop,), deadline = runner.loops, time.monotonic() + _MOST_SECONDS
        agent = loop.agent
        async with asyncio.timeout(plan.config.faults.timeout):
            step = await loop.reset()
            while trace.steps < steps and time.monotonic() < deadline:
                for name, each in step.items() if source.agents else [(None, step)]:
                    _note(trace, each, source.agents.get(name, spec.model.spaces).observation)
                step = await loop.step(await agent.act(step))
                trace.steps += plan.width
                if source.vector or step.done:
                    step = await (loop.restart(step) if source.vector else loop.reset())
        trace.episodes, trace.env_seconds = agent.episodes, runner.stopwatch.read()["env"]
    finally:
        await runner.close()
    return trace


def _note(trace: _Trace, step: Step, space: Any) -> None:
    if isinstance(space, Text):
        trace.opening += [step.obs] * (len(trace.opening) < _REPLAYED_STEPS)
        return
    trace.masked |= masks.find(step.obs, step.info) is not None
    if len(trace.opening) < _REPLAYED_STEPS:
        trace.opening.append(in_use(space, step.obs))
    pairs = map_nest(_pair, as_nest(space), in_use(space, step.obs))
    for path, (leaf, obs) in leaves(pairs, "obs"):
        if isinstance(leaf, Box) and (odd := obs[(obs < leaf.low) | (obs > leaf.high)]).size:
            trace.outside.setdefault(
                path,
                f"{path} held {odd[0]:.5g}, which is outside its declared bounds. "
                "Training goes on regardless; widen the Box if the value is right.",
            )
