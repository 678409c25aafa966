r"""Trains the agent of parcel_agent.py, which imports nothing of asyncrl, through an address.

asyncrl train algo=grpo model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct \
    env.factory=train_agent.questions loop=train_agent.AgentLoop algo.max_reply_tokens=32 \
    algo.batch_size=16 algo.lr=3e-4 algo.micro_batch_tokens=2048 stop.steps=800
"""

import asyncio
import itertools
import random

import gymnasium
import parcel_agent

import asyncrl

CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Delhi", "Rome", "Sydney", "Boston", "Madrid"]
ASKS = [
    "Where is parcel {other}? Sorry, I mean {wanted}.",
    "Parcel {other} has come, but {wanted} has not. Where is it?",
    "Parcel {other} was renumbered {wanted}. Where is it?",
    "I got parcel {other}. Where is number {wanted}?",
    "Where is {wanted}? I already have parcel {other}.",
]

_random = random.Random(0)
DATABASE = {number: _random.choice(CITIES) for number in _random.sample(range(100, 1000), 900)}


def reward(question: dict, answer: str) -> float:
    return float([city for city in CITIES if city in answer] == [question["city"]])


def questions(held_out: bool = False) -> gymnasium.Env:
    """No parcel is named in both parts, and only the tool knows where a parcel is."""
    numbers = list(DATABASE)[:200] if held_out else list(DATABASE)[200:]
    items = [
        {"prompt": ask.format(wanted=wanted, other=other), "city": DATABASE[wanted]}
        for wanted, other in itertools.pairwise(numbers)
        for ask in ASKS
        if DATABASE[wanted] != DATABASE[other]
    ]
    return asyncrl.prompt_env(items, reward)


class AgentLoop(asyncrl.Loop):
    async def run_episode(self) -> None:
        step = await self.reset()
        async with self.agent.endpoint() as url:
            answer = await asyncio.to_thread(parcel_agent.answer, step.obs, DATABASE, url)
        await self.agent.observe(answer, await self.step(answer))
