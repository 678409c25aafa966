"""The loop that users override when an env has several agents."""

from collections.abc import Coroutine, Hashable, Mapping

from asyncrl.data import Nest, Steps
from asyncrl.loops.agent import Agents
from asyncrl.loops.loop import BaseLoop


class MultiAgentLoop(BaseLoop):
    """One PettingZoo env, parallel or turn-based.

    `Steps` has a `Step` for each agent that must act now or has just ended. Its reward is all that
    the agent has earned since its last one.
    """

    agent: Agents  # type: ignore[assignment]

    async def run_episode(self) -> None:
        """Override this. It is called again and again. Returning early truncates the episode."""
        steps = await self.reset()
        while not steps.done:
            actions = await self.agent.act(steps)
            steps = await self.step(actions)
            await self.agent.observe(actions, steps)

    def reset(
        self, options: Mapping[str, object] | None = None, *, seed: int | None = None
    ) -> Coroutine[None, None, Steps]:
        """Await it to start an episode. The env gets `options`, and `seed` in place of ours."""
        return self._stepper.reset(seed, options)

    def step(self, actions: Mapping[Hashable, Nest]) -> Coroutine[None, None, Steps]:
        """Await it with an action for each agent whose latest `Step` is not done."""
        return self._stepper.step(actions)
