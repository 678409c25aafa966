"""Serves a replay `Buffer` to other processes, which fill it and sample it at a chosen ratio."""

import asyncio
import math
from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike

from asyncrl.data import Batch, Nest
from asyncrl.errors import ConfigError
from asyncrl.replay.buffer import Buffer, checked_shape
from asyncrl.rpc import Remote, remote


class Replay(Remote):
    """Stores each step once, and gives transitions of `n_step` steps.

        replay = program.serve("replay", Replay, 100_000, alpha=0.6)
        await replay.insert(steps)                      # [time, batch]
        batch = await replay.sample(256, beta=0.4)
        await replay.update_priorities(batch["id"], errors)

    `sample` waits for `min_size` steps. With `samples_per_insert`, each later step pays for that
    many samples: `sample` waits until they are paid for, and `insert` waits rather than run more
    than `slack` steps ahead of them.
    """

    def __init__(
        self,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float = 0.0,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        slack: int = 1000,
        seed: int | None = None,
        device: str | None = None,
        first_steps: bool = False,
    ) -> None:
        counts = {"capacity": capacity, "n_step": n_step, "min_size": min_size, "slack": slack}
        for name, value in counts.items():
            if not (1 <= value < 2**31 and value == int(value)):
                raise ConfigError(f"{name}={value} must be a whole number from 1 to 2**31 - 1.")
        for name, share in {"gamma": gamma, "alpha": alpha}.items():
            if not 0 <= share <= 1:
                raise ConfigError(f"{name}={share} must be from 0 to 1.")
        if min_size > capacity:
            raise ConfigError(
                f"min_size={min_size:,} is more than capacity={capacity:,}, so sample would wait "
                "for ever. Lower min_size."
            )
        if samples_per_insert is not None and not 0 < samples_per_insert < math.inf:
            raise ConfigError(f"samples_per_insert={samples_per_insert} must be above 0, or None.")
        self.buffer = Buffer(int(capacity), int(n_step), gamma, alpha, seed, device, first_steps)
        """The steps, for code in the same process. With a `device`, observations are there too."""
        self._min_size, self._ratio, self._slack = min_size, samples_per_insert, slack
        self._changed = asyncio.Condition()
        self._inserted = self._sampled = self._largest_insert = self._largest_sample = 0

    @remote
    async def insert(self, steps: Mapping[str, Nest]) -> None:
        """Arrays of `[time, batch]`: obs, action, reward, next_obs, the two flags, and any more."""
        size = math.prod(checked_shape(steps))
        self._note_sizes(size, 0)
        await self._wait(lambda: self._lead() + size * bool(self._ratio) <= self._slack)
        self.buffer.insert(steps)
        self._inserted += int(steps["valid"].sum()) if "valid" in steps else size

    @remote
    async def sample(self, size: int, beta: float = 1.0, count: int | None = None) -> Batch:
        """Transitions with `discount`, `weight` and `id` added: `[size]`, or `[count, size]`."""
        if size < 1:
            raise ValueError(f"size={size} must be at least 1.")
        rows = math.prod(shape := (count, size) if count else (size,))
        self._note_sizes(0, rows)
        await self._wait(lambda: len(self.buffer) >= self._min_size and self._lead(rows) >= 0)
        self._sampled += rows
        return self.buffer.sample(*shape, beta=beta)

    @remote
    async def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        self.buffer.update_priorities(ids, priorities)

    @remote
    async def clear(self) -> None:
        await self._wait(lambda: True)
        self.buffer.clear()
        self._inserted = self._sampled = 0

    @remote
    async def info(self) -> dict[str, int]:
        """The steps that it holds, their bytes, and the counts since it was last cleared."""
        counts = {"inserted": self._inserted, "sampled": self._sampled}
        return {"size": len(self.buffer), "bytes": self.buffer.nbytes, **counts}

    def _lead(self, samples: int = 0) -> float:
        """In steps, how far inserts would be ahead after this many more samples."""
        if not self._ratio:
            return 0
        return self._inserted - self._min_size - (self._sampled + samples) / self._ratio

    def _note_sizes(self, insert: int, sample: int) -> None:
        """Refuse the call that could leave an insert and a sample waiting for each other."""
        insert, sample = max(insert, self._largest_insert), max(sample, self._largest_sample)
        if self._ratio and (needed := insert + sample / self._ratio) > self._slack:
            raise ValueError(
                f"Inserts of {insert:,} steps and samples of {sample:,} could wait for each other "
                f"for ever with slack={self._slack:,}. Raise it to {math.ceil(needed):,} or more."
            )
        self._largest_insert, self._largest_sample = insert, sample

    async def _wait(self, ready: Callable[[], bool]) -> None:
        """Wait until `ready`. Other waiters check again at the caller's next `await`."""
        async with self._changed:
            await self._changed.wait_for(ready)
            self._changed.notify_all()
