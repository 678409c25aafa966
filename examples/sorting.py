r"""A single-turn task for a language model: a list of prompts, and a reward function.

asyncrl train algo=grpo model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct \
    env.factory=sorting.make algo.max_reply_tokens=12 stop.seconds=600
"""

import itertools
import random

import gymnasium

import asyncrl

OPENING = [
    {"role": "system", "content": "Sort the numbers, smallest first."},
    {"role": "user", "content": "52 18 37"},
    {"role": "assistant", "content": "18 37 52"},
]


def questions(held_out: bool = False) -> list[dict]:
    """No three numbers are in both parts, in any order."""
    generator = random.Random(0)
    answers = generator.sample(list(itertools.combinations(map(str, range(10, 100)), 3)), 5000)
    return [
        {
            "prompt": [*OPENING, {"role": "user", "content": " ".join(generator.sample(x, 3))}],
            "answer": list(x),
        }
        for x in (answers[:1000] if held_out else answers[1000:])
    ]


def reward(question: dict, reply: str) -> float:
    return float(reply.split() == question["answer"])


def make(held_out: bool = False) -> gymnasium.Env:
    return asyncrl.prompt_env(questions(held_out), reward)
