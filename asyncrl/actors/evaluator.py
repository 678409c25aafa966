"""The part that scores a policy, by running the run's Loop on envs of its own."""

import asyncio
import itertools
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asyncrl import seeds
from asyncrl.actors.publication import Follower, Publication
from asyncrl.actors.runner import LoopRunner, SavedStates
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.video import Video
from asyncrl.envs import info
from asyncrl.launch.part import Part
from asyncrl.launch.private import with_private
from asyncrl.models.completer import Completer
from asyncrl.models.inference import Acting, Inference
from asyncrl.models.model import ModelSpec
from asyncrl.models.shared_weights import read_weights
from asyncrl.records import Episode
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.codec import record
from asyncrl.rpc.shared import SharedFile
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
        returns, lengths = [x.score for x in episodes], [x.length for x in episodes]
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


@record
class Subject(NamedTuple):
    """What is evaluated: weights, and the states of training that the evaluation starts from."""

    policies: Publication
    states: SavedStates
    services: dict[str, Any]
    """The state of each service, by the name of its part."""


@dataclass
class Evaluator(Remote):
    """Each env plays a number of episodes that is fixed beforehand, so short ones gain nothing."""

    spec: ActorSpec
    runner_class: type[LoopRunner]
    config: EvalConfig
    training_envs: int
    """Its own envs are numbered after those of training, and it has no more of them."""
    seed: int
    services: list[Part]
    faults: Faults | None
    learner: Handle
    """The part that has the files of the weights, unless this process has them."""
    device: str = "cpu"
    threads: int = 1

    def __post_init__(self) -> None:
        source, first = self.spec.source, self.training_envs
        self._seed = seeds.derive(self.seed, "evaluation")
        self._width = source.fixed_width or min(self.config.episodes, first, _MOST_ENVS)
        self._envs = range(first, first + self._width, self._width if source.vector else 1)
        self._acting = Acting(self.device, self.config.deterministic)
        self._inferences = {policy: self._build(x) for policy, x in self.spec.models.items()}
        self._runner: Any = None
        self._cut_off, self._tally = 0, Tally()

    async def main(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._close()

    @remote(in_flight=1)
    async def evaluate(self, subject: Subject, video: str | None = None) -> dict[str, Any]:
        """The services are copies, so that training never sees what an evaluation does to them."""
        subject = subject._replace(
            policies=await Follower(self.learner).with_files(subject.policies)
        )
        for policy, inference in self._inferences.items():
            seed = seeds.derive(self._seed, policy)
            await self._load(inference, subject.policies.weights[policy], seed)
        self._subject, self._cut_off = subject, 0
        copies = [replace(x, state=subject.services.get(x.name)) for x in self.services]
        return await with_private(copies, self._evaluate(video), threaded=bool(self.spec.timeout))

    def _build(self, model: ModelSpec) -> Any:
        return Inference(model.build(), self._acting)

    async def _load(self, inference: Any, weights: SharedFile, seed: int) -> None:
        inference.load(0, weights)
        inference.seed_passes(seed)

    async def _evaluate(self, video: str | None) -> dict[str, Any]:
        runner = await self._ready(self._seed, render=bool(video))
        film = video and Video(
            Path(video), self.spec.source.frames_per_second(runner.steppers[0].env)
        )
        runner.steppers[0].on_frame = film and film.add
        played: list[list[Episode]] = []
        try:
            played = await (self._play_vector if self.spec.source.vector else self._play)(runner)
        finally:
            if film:
                film.close(keep=bool(played))
        count = self.config.episodes
        episodes = [played[i % self._width][i // self._width] for i in range(count)]
        means = info.metrics(episodes)
        by_policy = {k: means.pop(k) for k in list(means) if not k.startswith(info.PREFIX)}
        metrics = {"metrics": self._tally.take_means() | means}
        return self.config.summarise(episodes, self._cut_off) | metrics | by_policy

    def _share(self, env: int) -> range:
        """The numbers of the episodes that one env plays."""
        return range(env, self.config.episodes, self._width)

    async def _play(self, runner: LoopRunner) -> list[list[Episode]]:
        async def play(env: int) -> list[Episode]:
            ended, stepper, episodes = runner.agents[env].episodes, runner.steppers[env], []
            for number in self._share(env):
                stepper.seed = seeds.derive(self._seed, number)
                if self.config.opponent:
                    stepper.env.unwrapped.seat = number % 2
                ended.clear()
                await runner.play(env, ended.__len__, "self.step")
                episodes.append(ended[0])  # Any later one of that call had no seed of its own.
                self._cut_off += not stepper.ended_by_itself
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
                self._cut_off += not stepper.ended_by_itself and len(played[row]) < len(
                    self._share(row)
                )
                played[row].append(episode)
            if episode.length == stepper.max_steps:
                cut.add(row)
            if not row:
                stepper.on_frame = None
            if self._unfinished(played) <= cut:
                enough.set()

        stepper.on_episode = on_episode
        await until_done(enough.wait(), runner.train(0))
        await self._close()  # Its envs are in mid-episode, and some can be seeded only when made.

    def _unfinished(self, played: list[list[Episode]]) -> set[int]:
        return {env for env, x in enumerate(played) if len(x) < len(self._share(env))}

    async def _ready(self, seed: int, render: bool = False) -> LoopRunner:
        runner = self._runner or await self._open(seed, render)
        policies, (loops, wrappers), _ = self._subject
        loops = dict(zip(self._envs, itertools.cycle(loops.values()), strict=False))
        await runner.load(SavedStates(loops, wrappers))
        runner.opponents.receive(policies, dict.fromkeys(self.spec.models, self._acting))
        return runner

    async def _open(self, seed: int, render: bool) -> LoopRunner:
        torch.set_num_threads(self.threads)
        runner = self.runner_class(self.spec, self._envs, self._inferences, False, self.faults)
        self._runner, runner.tally = runner, self._tally
        await runner.open(seed, render=render)
        for loop, stepper in zip(runner.loops, runner.steppers, strict=True):
            loop.agent.deterministic = self.config.deterministic
            stepper.max_steps = min(stepper.max_steps or sys.maxsize, self.config.max_steps)
        return runner

    async def _close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            await runner.close()


class TextEvaluator(Evaluator):
    """Evaluates a language model, which needs a device or several threads."""

    async def main(self) -> None:
        try:
            await super().main()
        finally:
            for generator in self._inferences.values():
                generator.close()

    def _build(self, model: ModelSpec) -> Completer:
        torch.set_num_threads(self.threads)
        return Completer(model, self.device, self.config.deterministic)

    async def _load(self, inference: Completer, weights: SharedFile, seed: int) -> None:
        await inference.load(read_weights(weights))
        torch.manual_seed(seed)
