"""The env-agent loop that users override."""

from collections.abc import Coroutine, Mapping
from typing import Any

import numpy as np

from asyncrl.data import Nest, Step
from asyncrl.loops.agent import Agent


class BaseLoop:
    """What every kind of Loop has. It is all set by the time that your `__init__` runs.

    Keys beside `loop._target_` are the arguments of that `__init__`. With `state_dict` and
    `load_state_dict`, a Loop is saved in checkpoints.
    """

    env: Any
    agent: Agent
    services: Mapping[str, Any]
    """The handles of the run's Remotes, by their names in the config."""
    algo: Any
    """The algorithm's settings."""
    index: int
    """The env's number in the run. The envs of evaluation come after those of training."""
    training: bool
    """False in evaluation, where the agent stores nothing."""
    np_random: np.random.Generator
    """Seeded for this Loop alone, so that what it draws repeats on any layout."""

    _stepper: Any

    def log(self, name: str, value: float) -> None:
        """Report a metric. Its mean goes to `loop/NAME`, or in evaluation to `eval/NAME`."""
        self._stepper.tally.add(name, value)


class Loop(BaseLoop):
    """One env and its agent. Whenever a Loop awaits, the others of its process run."""

    async def run_episode(self) -> None:
        """Override this. It is called again and again. Returning early truncates the episode."""
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            step = await self.step(action)
            await self.agent.observe(action, step)

    def reset(
        self, options: Mapping[str, object] | None = None, *, seed: int | None = None
    ) -> Coroutine[None, None, Step]:
        """Await it to start an episode. The env gets `options`, and `seed` in place of ours."""
        return self._stepper.reset(seed, options)

    def step(self, action: Nest) -> Coroutine[None, None, Step]:
        """Await it for a checked copy of the env's answer. The score counts this reward."""
        return self._stepper.step(action)
