"""A Loop that gets each reply through its address with OpenAI's client, to measure the cost."""

import functools

from openai import AsyncOpenAI

import asyncrl


@functools.cache
def shared_client() -> AsyncOpenAI:
    """A new client would read the system's certificates for each episode."""
    return AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="unused")


class ThroughAddress(asyncrl.Loop):
    async def run_episode(self) -> None:
        step = await self.reset()
        async with self.agent.endpoint() as url:
            client = shared_client().with_options(base_url=url)
            response = await client.chat.completions.create(model="any", messages=step.obs)
        reply = response.choices[0].message.content
        await self.agent.observe(reply, await self.step(reply))
