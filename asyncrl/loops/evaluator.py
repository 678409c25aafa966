"""The part that scores a policy, on envs of its own."""

import asyncio
import copy
import itertools
import statistics
import sys
from dataclasses import dataclass
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.loops.agent import Agent
from asyncrl.loops.batcher import LocalBatcher
from asyncrl.loops.crew import Crew, Scene
from asyncrl.models.inference import Inference, Weights
from asyncrl.replay.fragments import Episode
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import together
from asyncrl.settings import setting

_MOST_LOOPS = 16


@dataclass
class EvalConfig:
    every: int | None = setting(None, "Env steps between evaluations; null for none.", ge=1)
    episodes: int = setting(10, "Episodes in each.", ge=1)
    deterministic: bool = setting(True, "Take the most likely action.")
    max_steps: int = setting(100_000, "Cut off an episode that runs this long.", ge=1)


class Evaluator(Remote):
    """Each episode has its own seed and is played to its end, so short ones are not favoured."""

    def __init__(
        self, scene: Scene, config: EvalConfig, first_env: int, most_loops: int, seed: int
    ) -> None:
        self._scene, self._config, self._seed = scene, config, seed
        count = min(config.episodes, most_loops, _MOST_LOOPS)
        self._envs = range(first_env, first_env + count)
        self._crew = Crew(scene, count)
        self._inference: Inference | None = None

    async def main(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._crew.close()

    @remote(in_flight=1)
    async def evaluate(self, weights: Weights, states: dict[int, Any]) -> dict[str, Any]:
        """`states` are those of the training Loops, which these Loops start from."""
        inference = self._inference or await self._open()
        inference.load(0, weights)
        crew, count = self._crew, self._config.episodes
        for loop, state in zip(crew.loops, itertools.cycle(states.values())):
            loop.load_state_dict(copy.deepcopy(state))  # type: ignore[attr-defined]
        episodes: list[Episode] = [(0.0, 0)] * count

        async def play(lane: int) -> None:
            ended = crew.loops[lane].agent.episodes
            for number in range(lane, count, len(crew.loops)):
                crew.steppers[lane].seed = seeds.derive(self._seed, "evaluation", number)
                ended.clear()
                await crew.play(lane, ended.__len__, "self.step")
                episodes[number] = ended[0]

        await together(*map(play, range(len(crew.loops))))
        returns, lengths = map(list, zip(*episodes, strict=True))
        if cut := lengths.count(self._config.max_steps):
            message = f"eval.max_steps={self._config.max_steps} cut off {cut} of {count} episodes."
            print(message, file=sys.stderr)
        return {
            "episodes": count,
            "return_mean": statistics.fmean(returns),
            "return_std": statistics.pstdev(returns),
            "length_mean": statistics.fmean(lengths),
            "returns": returns,
            "lengths": lengths,
            "metrics": crew.tally.take_means(),
        }

    async def _open(self) -> Inference:
        torch.set_num_threads(1)
        crew, model = self._crew, self._scene.model
        self._inference = Inference(model.build(), deterministic=self._config.deterministic)
        batcher = LocalBatcher(self._inference, model.spaces, len(self._envs), crew.stopwatch)
        agents = {index: Agent(batcher, lane) for lane, index in enumerate(self._envs)}
        await crew.open(agents, training=False)
        for stepper in crew.steppers:
            stepper.max_steps = min(stepper.max_steps or sys.maxsize, self._config.max_steps)
        return self._inference
