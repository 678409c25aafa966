"""Where actors hand in groups of conversations. A few are kept for people to read."""

import time
from typing import Any

from asyncrl.data import Batch
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay import conversations
from asyncrl.replay.conversations import Conversation
from asyncrl.replay.fragments import Fragment
from asyncrl.runs.metrics import CONVERSATIONS, MetricsFile
from asyncrl.training.attempt import Attempt
from asyncrl.training.batch_source import BatchSource

_LEAST_SECONDS_PER_SAMPLE = 5.0


class GroupSource(BatchSource):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._samples = MetricsFile(attempt.run, CONVERSATIONS)
        self._env_steps = attempt.progress.env_steps
        self._began = self._due = time.monotonic()

    def _unpack(self, steps: Any, labels: Any) -> list[Fragment]:
        groups = ([Conversation(**x) for x in group] for group in steps)
        return [Fragment(a, b, x, range(0)) for (a, b), x in zip(labels, groups, strict=True)]

    def _join(self, taken: list[Fragment]) -> tuple[dict[str, Batch], int]:
        groups = [fragment.steps for fragment in taken]
        count = sum(len(x.extras) for group in groups for x in group)
        self._env_steps += count
        if (now := time.monotonic()) >= self._due:
            self._due = now + max(_LEAST_SECONDS_PER_SAMPLE, (now - self._began) / 100)
            self._sample(groups[0])
        return {DEFAULT_MODULE: conversations.join(groups, [x.ticket for x in taken])}, count

    def _sample(self, group: list[Conversation]) -> None:
        group = [x for x in group if x.tokens] or group
        for rank, choose in {"best": max, "worst": min}.items():
            chosen = choose(group, key=lambda x: (not x.failed, x.reward))
            row = {"env_steps": self._env_steps, "rank": rank, "reward": chosen.reward}
            self._samples.append(row | {"messages": chosen.messages})
