"""The loop that users override when an env has several agents."""

from collections.abc import Coroutine, Mapping
from typing import Any

from asyncrl.data import Steps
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

    def reset(self, options: dict[str, Any] | None = None) -> Coroutine[Any, Any, Steps]:
        """Await it to start an episode. The env is seeded for you, and gets `options`."""
        return self._stepper.reset(options)

    def step(self, actions: Mapping[Any, Any]) -> Coroutine[Any, Any, Steps]:
        """Await it with an action for each agent whose latest `Step` is not done."""
        return self._stepper.step(actions)
