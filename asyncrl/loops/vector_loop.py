"""The env-agent loop for envs that step many at once."""

from collections.abc import Mapping
from typing import NoReturn

from asyncrl.data import Nest, Step
from asyncrl.loops.loop import BaseLoop


class VectorLoop(BaseLoop):
    """A group of envs and their agent. Actions and the fields of a `Step` have a row per env.

    They are numpy arrays, or tensors on the env's device if the env gives tensors.

    Override `run`. Some vector envs spend a step on resetting: a row that is still `done` after
    `restart` is such an env. Its next step has reward 0, and is not trained on.
    """

    async def run(self) -> NoReturn:
        step = await self.reset()
        while True:
            action = await self.agent.act(step)
            step = await self.step(action)
            await self.agent.observe(action, step)
            step = await self.restart(step)

    async def reset(
        self, options: Mapping[str, object] | None = None, *, seed: int | None = None
    ) -> Step:
        """Start every env, once. The vector env gets `options`, and `seed` in place of ours."""
        return await self._stepper.reset(seed, options)

    async def step(self, action: Nest) -> Step:
        """Step every env. Where an episode ends, `obs` is its final observation."""
        return await self._stepper.step(action)

    async def restart(self, step: Step) -> Step:
        """`step`, with the first observation of a new episode in each row that was done."""
        return await self._stepper.restart(step)
