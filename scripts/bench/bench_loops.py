"""A Loop that overrides `run_episode`, to measure what that costs."""

import asyncrl


class ShapedLoop(asyncrl.Loop):
    async def run_episode(self) -> None:
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            step = await self.step(action)
            reward = step.reward - 0.1 * abs(float(step.obs[0]))
            await self.agent.observe(action, step._replace(reward=reward))
