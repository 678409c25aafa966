r"""A single-turn task for a language model: a list of prompts, and a reward function.

asyncrl train algo=grpo model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct \
    env.factory=largest.make algo.max_reply_tokens=16 algo.lr=3e-4 stop.seconds=900
"""

import random
import re

import gymnasium

import asyncrl


def questions(held_out: bool = False) -> list[dict]:
    generator = random.Random(0)
    triples = list(dict.fromkeys(tuple(generator.sample(range(10, 100), 3)) for _ in range(3000)))
    return [
        {"prompt": f"Which is the largest of {a}, {b} and {c}?", "answer": str(max(a, b, c))}
        for a, b, c in (triples[:1000] if held_out else triples[1000:])
    ]


def reward(question: dict, reply: str) -> float:
    """The last number in the reply is its answer."""
    return float(re.findall(r"\d+", reply)[-1:] == [question["answer"]])


def make(held_out: bool = False) -> gymnasium.Env:
    return asyncrl.prompt_env(questions(held_out), reward)
