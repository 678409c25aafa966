"""The task of the `grpo` workloads. The peer imports this too."""

import asyncio
import sys
from pathlib import Path

from bench_envs import wait

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT), str(ROOT / "examples")]

import sorting  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS, GROUP, RANK, ALPHA = 12, 8, 16, 32
MEAN_TOOL_WAIT = 2.0
questions = sorting.questions


async def reward(question: dict, reply: str, tool: bool) -> float:
    if tool:
        await asyncio.sleep(wait(MEAN_TOOL_WAIT))
    return sorting.reward(question, reply)


def make(tool: bool):
    import asyncrl

    async def judged(question: dict, reply: str) -> float:
        return await reward(question, reply, tool)

    return asyncrl.prompt_env(questions(), judged)
