"""The part that scores a policy, on envs of its own."""

import asyncio
import copy
import itertools
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.loops.batcher import LocalBatcher
from asyncrl.loops.crew import Crew, Scene
from asyncrl.loops.video import Video
from asyncrl.models.inference import Inference, Weights
from asyncrl.replay.fragments import Episode, returns_by_policy
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import together, until_done
from asyncrl.settings import setting
from asyncrl.tally import Tally

_MOST_ENVS = 16


@dataclass
class EvalConfig:
    every: int | None = setting(None, "Env steps between evaluations; null for none.", ge=1)
    episodes: int = setting(10, "Episodes in each.", ge=1)
    deterministic: bool = setting(True, "Take the most likely action.")
    max_steps: int = setting(100_000, "Cut off an episode that runs this long.", ge=1)
    video: bool = setting(False, "Save the first episode of each in the run's `videos/`.")


class Evaluator(Remote):
    """Each env plays a number of episodes that is fixed beforehand, so short ones gain nothing."""

    def __init__(
        self,
        scene: Scene,
        config: EvalConfig,
        first_env: int,
        most_envs: int,
        seed: int,
        faults: Any,
    ) -> None:
        self._faults = faults
        self._scene, self._config, self._seed = scene, config, seeds.derive(seed, "evaluation")
        self._width = scene.source.fixed_width or min(config.episodes, most_envs, _MOST_ENVS)
        step = self._width if scene.source.vector else 1
        self._envs = range(first_env, first_env + self._width, step)
        self._inferences = {
            policy: Inference(spec.build(), deterministic=config.deterministic)
            for policy, spec in scene.models.items()
        }
        self._crew: Crew | None = None
        self._states: list[Any] = []
        self._tally = Tally()

    async def main(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._close()

    @remote(in_flight=1)
    async def evaluate(
        self, weights: dict[str, Weights], states: dict[int, Any], video: str | None = None
    ) -> dict[str, Any]:
        """`states` are those of the training Loops, which these Loops start from."""
        for policy, inference in self._inferences.items():
            inference.load(0, weights[policy])
        self._states = list(states.values())
        crew = await self._ready(self._seed, render=bool(video))
        film = video and Video(Path(video), self._scene.source.frames_per_second(crew.loops[0].env))
        crew.steppers[0].on_frame = film and film.add
        played: list[list[Episode]] = []
        try:
            played = await (self._play_vector if self._scene.source.vector else self._play)(crew)
        finally:
            if film:
                film.close(keep=bool(played))
        count = self._config.episodes
        episodes = [played[i % self._width][i // self._width] for i in range(count)]
        returns, lengths = ([episode[i] for episode in episodes] for i in range(2))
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
            "metrics": self._tally.take_means(),
        } | returns_by_policy(episodes)

    def _share(self, lane: int) -> range:
        """The numbers of the episodes that one env plays."""
        return range(lane, self._config.episodes, self._width)

    async def _play(self, crew: Crew) -> list[list[Episode]]:
        async def play(lane: int) -> list[Episode]:
            ended, stepper, episodes = crew.loops[lane].agent.episodes, crew.steppers[lane], []
            for number in self._share(lane):
                stepper.seed = seeds.derive(self._seed, number)
                ended.clear()
                await crew.play(lane, ended.__len__, "self.step")
                episodes.append(ended[0])
                stepper.on_frame = None
            return episodes

        return await together(*map(play, range(self._width)))

    async def _play_vector(self, crew: Crew) -> list[list[Episode]]:
        played: list[list[Episode]] = [[] for _ in range(self._width)]
        await self._play_round(crew, played)
        while self._unfinished(played):
            seed = seeds.derive(self._seed, "round", sum(map(len, played)))
            await self._play_round(await self._ready(seed), played)
        return played

    async def _play_round(self, crew: Crew, played: list[list[Episode]]) -> None:
        """One env of a vector cannot be reset, so once it is cut off it waits for a new round."""
        (stepper,), enough, cut = crew.steppers, asyncio.Event(), set[int]()

        def on_episode(row: int, episode: Episode) -> None:
            if row not in cut:
                played[row].append(episode)
            if episode[1] == stepper.max_steps:
                cut.add(row)
            if not row:
                stepper.on_frame = None
            if self._unfinished(played) <= cut:
                enough.set()

        stepper.on_episode = on_episode
        await until_done(enough.wait(), crew.run_vector(0))
        await self._close()  # Its envs are in mid-episode, and some can be seeded only when made.

    def _unfinished(self, played: list[list[Episode]]) -> set[int]:
        return {lane for lane, x in enumerate(played) if len(x) < len(self._share(lane))}

    async def _ready(self, seed: int, render: bool = False) -> Crew:
        crew = self._crew or await self._open(seed, render)
        for loop, state in zip(crew.loops, itertools.cycle(self._states)):
            loop.load_state_dict(copy.deepcopy(state))
        return crew

    async def _open(self, seed: int, render: bool) -> Crew:
        torch.set_num_threads(1)
        crew = self._crew = Crew(self._scene, self._envs, training=False, faults=self._faults)
        crew.tally = self._tally
        batchers = {k: LocalBatcher(x, self._scene, crew, k) for k, x in self._inferences.items()}
        await crew.open(batchers, seed, render=render)
        for stepper in crew.steppers:
            stepper.max_steps = min(stepper.max_steps or sys.maxsize, self._config.max_steps)
        return crew

    async def _close(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            await crew.close()
