r"""Trains the agent of parcel_agent.py, which imports nothing of asyncrl, through an address.

asyncrl train algo=grpo model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct \
    env.factory=train_agent.questions loop=train_agent.AgentLoop algo.max_reply_tokens=32 \
    algo.batch_size=16 algo.lr=3e-4 algo.micro_batch_tokens=2048 stop.steps=1000
"""

import asyncio
import random
import re

import gymnasium
import parcel_agent

import asyncrl

FACTS = {
    "city": ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Delhi", "Rome", "Sydney", "Boston"],
    "name": ["Ada", "Ben", "Carla", "David", "Emma", "Felix", "Grace", "Henry", "Iris"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"],
}
ASKS = {
    "city": "Where is parcel {}?",
    "name": "Who is parcel {} for?",
    "day": "When is parcel {} due?",
}

_random = random.Random(0)
PARCELS = {
    number: {kind: _random.choice(values) for kind, values in FACTS.items()}
    for number in _random.sample(range(100, 1000), 900)
}
DATABASE = {number: "in {city}, for {name}, due {day}".format(**x) for number, x in PARCELS.items()}


def reward(question: dict, answer: str) -> float:
    """The answer must name the fact that was asked for, and no other."""
    named = set(re.findall(r"\w+", answer)) & {x for values in FACTS.values() for x in values}
    return float(named == {question["answer"]})


def questions(held_out: bool = False) -> gymnasium.Env:
    """No parcel is in both parts, and only the tool knows anything about a parcel."""
    numbers = list(PARCELS)[:200] if held_out else list(PARCELS)[200:]
    items = [
        {"prompt": ask.format(number), "answer": PARCELS[number][kind]}
        for number in numbers
        for kind, ask in ASKS.items()
    ]
    return asyncrl.prompt_env(items, reward)


class AgentLoop(asyncrl.Loop):
    async def run_episode(self) -> None:
        step = await self.reset()
        async with self.agent.endpoint() as url:
            answer = await asyncio.to_thread(parcel_agent.answer, step.obs, DATABASE, url)
        await self.agent.observe(answer, await self.step(answer))
