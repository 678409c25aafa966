r"""A language model that calls a tool: it must look a person up before it can say where they live.

asyncrl train algo=grpo model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct \
    env.factory=directory.Directory algo.max_reply_tokens=8 stop.seconds=600
"""

import asyncio
import re

import gymnasium
from gymnasium.spaces import Text

NAMES = ["Ada", "Ben", "Carla", "David", "Emma", "Felix", "Grace", "Henry", "Iris", "Jack"]
CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Delhi", "Rome", "Sydney", "Boston"]
OPENING = [
    {"role": "system", "content": "To look someone up, reply find(NAME). Then name the city."},
    {"role": "user", "content": "Where does Tom live?"},
    {"role": "assistant", "content": "find(Tom)"},
    {"role": "user", "content": "Tom: Berlin"},
    {"role": "assistant", "content": "Berlin"},
]
MOST_CALLS = 2


class Directory(gymnasium.Env):
    observation_space = action_space = Text(1000)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)  # The episodes of a group share a seed, and so a question.
        self.homes = {name: str(self.np_random.choice(CITIES)) for name in NAMES}
        self.wanted, self.calls = str(self.np_random.choice(NAMES)), 0
        return [*OPENING, {"role": "user", "content": f"Where does {self.wanted} live?"}], {}

    async def step(self, reply: str) -> tuple:
        if (call := re.match(r"find\((\w+)\)", reply)) and self.calls < MOST_CALLS:
            self.calls += 1
            return await self.find(call[1]), 0.0, False, False, {}
        right = [city for city in CITIES if city in reply] == [self.homes[self.wanted]]
        return "", float(right), True, False, {"is_success": right}

    async def find(self, name: str) -> str:
        await asyncio.sleep(0.1)  # As a real service would. The other episodes go on meanwhile.
        return f"{name}: {self.homes.get(name, 'unknown')}"
