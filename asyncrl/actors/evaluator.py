"""The part that scores a policy, on envs of its own."""

import asyncio
import copy
import itertools
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.actors.runner import LoopRunner
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.video import Video
from asyncrl.envs import info
from asyncrl.launch.part import Part
from asyncrl.launch.private import with_private
from asyncrl.models.generator import Generator
from asyncrl.models.inference import Inference, Weights
from asyncrl.models.model import ModelSpec
from asyncrl.replay.fragments import Episode, returns_by_policy
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import together, until_done
from asyncrl.runs.faults import Faults
from asyncrl.settings import setting
from asyncrl.tally import Tally

_MOST_ENVS = 16


@dataclass
class EvalConfig:
    every: int | None = setting(None, "Env steps between evaluations; null for none.", ge=1)
    episodes: int = setting(10, "Episodes in each.", ge=1, le=10**6)
    deterministic: bool = setting(True, "Take the most likely action.")
    max_steps: int = setting(100_000, "Cut off an episode that runs this long.", ge=1)
    video: bool = setting(False, "Save the first episode of each in the run's `videos/`.")
    opponent: str | None = setting(
        None, "Who a game of OpenSpiel is played against: `random`, or `mcts:N` for N simulations."
    )

    def summarise(self, episodes: list[Episode], cut_off: int) -> dict[str, Any]:
        """`cut_off` of them were ended by `max_steps` or by the Loop, and not by the env."""
        returns, lengths = ([episode[i] for episode in episodes] for i in range(2))
        if cut := min(lengths.count(self.max_steps), cut_off):
            message = f"eval.max_steps={self.max_steps} cut off {cut} of {len(episodes)} episodes."
            print(message, file=sys.stderr)
        return {
            "episodes": len(episodes),
            "return_mean": statistics.fmean(returns),
            "return_std": statistics.pstdev(returns),
            "length_mean": statistics.fmean(lengths),
            "returns": returns,
            "lengths": lengths,
            "cut_off": cut_off,
        }


class Evaluator(Remote):
    """Each env plays a number of episodes that is fixed beforehand, so short ones gain nothing."""

    _threads = 1

    def __init__(
        self,
        spec: ActorSpec,
        config: EvalConfig,
        first_env: int,
        most_envs: int,
        seed: int,
        services: list[Part],
        faults: Faults | None,
    ) -> None:
        self._services, self._faults = services, faults
        self._spec, self._config, self._seed = spec, config, seeds.derive(seed, "evaluation")
        self._width = spec.source.fixed_width or min(config.episodes, most_envs, _MOST_ENVS)
        step = self._width if spec.source.vector else 1
        self._envs = range(first_env, first_env + self._width, step)
        self._inferences = {policy: self._make_inference(x) for policy, x in spec.models.items()}
        self._runner: LoopRunner | None = None
        self._saved: dict[str, Any] = {}
        self._cut_off = 0
        self._tally = Tally()

    async def main(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._close()

    @remote(in_flight=1)
    async def evaluate(
        self, weights: dict[str, Weights], saved: dict[str, Any], video: str | None = None
    ) -> dict[str, Any]:
        """`saved` has the states of training's `loops`, `wrappers` and `services`, to start from.

        The services are copies, so that training never sees what an evaluation does to them.
        """
        for policy, inference in self._inferences.items():
            await self._load(inference, weights[policy], seeds.derive(self._seed, policy))
        self._saved, self._cut_off = saved | {"weights": weights}, 0
        copies = [replace(x, state=saved["services"].get(x.name)) for x in self._services]
        return await with_private(copies, self._evaluate(video), threaded=bool(self._spec.timeout))

    def _make_inference(self, model: ModelSpec) -> Any:
        return Inference(model.build(), deterministic=self._config.deterministic)

    async def _load(self, inference: Any, weights: Weights, seed: int) -> None:
        inference.load(0, weights)
        inference.stream = itertools.count(seed)

    async def _evaluate(self, video: str | None) -> dict[str, Any]:
        runner = await self._ready(self._seed, render=bool(video))
        film = video and Video(
            Path(video), self._spec.source.frames_per_second(runner.loops[0].env)
        )
        runner.steppers[0].on_frame = film and film.add
        played: list[list[Episode]] = []
        try:
            played = await (self._play_vector if self._spec.source.vector else self._play)(runner)
        finally:
            if film:
                film.close(keep=bool(played))
        count = self._config.episodes
        episodes = [played[i % self._width][i // self._width] for i in range(count)]
        result = self._config.summarise(episodes, self._cut_off) | {
            "metrics": self._tally.take_means() | info.metrics(episodes)
        }
        return result | returns_by_policy(episodes)

    def _share(self, lane: int) -> range:
        """The numbers of the episodes that one env plays."""
        return range(lane, self._config.episodes, self._width)

    async def _play(self, runner: LoopRunner) -> list[list[Episode]]:
        async def play(lane: int) -> list[Episode]:
            ended, stepper, episodes = runner.loops[lane].agent.episodes, runner.steppers[lane], []
            for number in self._share(lane):
                stepper.seed = seeds.derive(self._seed, number)
                if self._config.opponent:
                    stepper.env.unwrapped.seat = number % 2
                ended.clear()
                await runner.play(lane, ended.__len__, "self.step")
                episodes.append(ended[0])  # Any later one of that call had no seed of its own.
                self._cut_off += not stepper.whole
                stepper.on_frame = None
            return episodes

        return await together(*map(play, range(self._width)))

    async def _play_vector(self, runner: LoopRunner) -> list[list[Episode]]:
        played: list[list[Episode]] = [[] for _ in range(self._width)]
        await self._play_round(runner, played)
        while self._unfinished(played):
            seed = seeds.derive(self._seed, "round", sum(map(len, played)))
            await self._play_round(await self._ready(seed), played)
        return played

    async def _play_round(self, runner: LoopRunner, played: list[list[Episode]]) -> None:
        """One env of a vector cannot be reset, so once it is cut off it waits for a new round."""
        (stepper,), enough, cut = runner.steppers, asyncio.Event(), set[int]()

        def on_episode(row: int, episode: Episode) -> None:
            if row not in cut:
                self._cut_off += not stepper.whole and len(played[row]) < len(self._share(row))
                played[row].append(episode)
            if episode[1] == stepper.max_steps:
                cut.add(row)
            if not row:
                stepper.on_frame = None
            if self._unfinished(played) <= cut:
                enough.set()

        stepper.on_episode = on_episode
        await until_done(enough.wait(), runner.run_vector(0))
        await self._close()  # Its envs are in mid-episode, and some can be seeded only when made.

    def _unfinished(self, played: list[list[Episode]]) -> set[int]:
        return {lane for lane, x in enumerate(played) if len(x) < len(self._share(lane))}

    async def _ready(self, seed: int, render: bool = False) -> LoopRunner:
        runner = self._runner or await self._open(seed, render)
        for loop, state in zip(runner.loops, itertools.cycle(self._saved["loops"].values())):
            loop.load_state_dict(copy.deepcopy(state))
        await runner.load_wrappers(self._saved["wrappers"])
        pool = self._saved["opponents"], self._saved["weights"]
        runner.opponents.receive(0, *pool, {}, self._config.deterministic)
        return runner

    async def _open(self, seed: int, render: bool) -> LoopRunner:
        torch.set_num_threads(self._threads)
        runner = LoopRunner(self._spec, self._envs, self._inferences, False, self._faults)
        self._runner, runner.tally = runner, self._tally
        await runner.open(seed, render=render)
        for stepper in runner.steppers:
            stepper.max_steps = min(stepper.max_steps or sys.maxsize, self._config.max_steps)
        return runner

    async def _close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            await runner.close()


class TextEvaluator(Evaluator):
    """A language model is too large for one thread of a CPU."""

    def __init__(self, device: str, threads: int, *args: Any) -> None:
        self._device, self._threads = device, threads
        super().__init__(*args)

    async def main(self) -> None:
        try:
            await super().main()
        finally:
            for generator in self._inferences.values():
                generator.close()

    def _make_inference(self, model: ModelSpec) -> Generator:
        torch.set_num_threads(self._threads)
        return Generator(model, self._device, self._config.deterministic)

    async def _load(self, inference: Generator, weights: Weights, seed: int) -> None:
        await inference.load(weights)
        torch.manual_seed(seed)
