"""Vector envs behind one interface, whichever way they reset."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.data import Nest, assign, map_nest, stack, take
from asyncrl.errors import ConfigError
from asyncrl.internals import reset_some_envs
from asyncrl.spaces import in_use

Info = dict[str, Any]


def autoreset_mode(env: Any) -> Any:
    # The attribute first: some vector envs write the mode into metadata that they share.
    own = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    return own or getattr(env, "metadata", {}).get("autoreset_mode")


class Pool:
    """A Gymnasium vector env.

        obs, info = pool.reset(seed)
        pool.send(actions)                # may start the work elsewhere
        obs, reward, terminated, truncated, info = pool.receive()    # final obs where done
        obs, info = pool.restart(done, info)                         # unless `resets_on_step`

    With `resets_on_step`, the step after an episode's end ignores its action and only resets.
    """

    takes_seed = True
    """Whether `reset` uses its arguments. An envpool is seeded when it is made."""

    def __init__(self, env: Any) -> None:
        self.env, self.width = env, env.num_envs
        self.space: Any = None
        """The space of the observations that the run uses."""
        if (mode := autoreset_mode(env)) is None:
            raise ConfigError(
                f"{type(env).__name__} does not say when it resets. Set its "
                "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self._mode = AutoresetMode(mode)
        self.resets_on_step = self._mode is AutoresetMode.NEXT_STEP
        self._in_processes = hasattr(type(env), "step_async")

    def reset(self, seed: int, options: Info | None = None) -> tuple[Nest, Info]:
        return self.env.reset(seed=seed, **{} if options is None else {"options": options})

    def send(self, actions: Nest) -> None:
        self._actions = actions
        if self._in_processes:
            self.env.step_async(actions)

    def receive(self) -> tuple[Any, ...]:
        result = self.env.step_wait() if self._in_processes else self.env.step(self._actions)
        obs, reward, terminated, truncated, info = result
        if self._mode is AutoresetMode.SAME_STEP and np.any(
            done := np.logical_or(terminated, truncated)
        ):
            self._first, finals = obs, info["final_obs"]
            obs = copy.deepcopy(in_use(self.space, obs))
            batched = getattr(finals, "dtype", None) != np.dtype(object) and not isinstance(
                finals, list
            )
            if batched:
                assign(obs, done, take(in_use(self.space, finals), done))
            else:
                assign(obs, done, stack([in_use(self.space, finals[i]) for i in done.nonzero()[0]]))
        return obs, reward, terminated, truncated, info

    def restart(self, done: np.ndarray, info: Info) -> tuple[Nest, Info]:
        """All the observations, of which only the rows that were `done` count."""
        if self._mode is AutoresetMode.SAME_STEP:
            return self._first, info
        obs, fresh = self.env.reset(options={"reset_mask": done.copy()})
        info = dict(info)
        for key, rows in fresh.items():
            if isinstance(rows, np.ndarray) and getattr(info.get(key), "shape", 0) == rows.shape:
                rows, new = info[key].copy(), rows
                rows[done] = new[done]
            info[key] = rows
        return obs, info

    def render(self) -> np.ndarray:
        return self.env.render()[0]

    def close(self) -> None:
        self.env.close()


class EnvPool(Pool):
    """envpool in sync mode. Its threads step between `send` and `receive`."""

    takes_seed = False

    def reset(self, seed: int, options: Info | None = None) -> tuple[Nest, Info]:
        return self.env.reset()

    def send(self, actions: Nest) -> None:
        self.env.send(actions)

    def receive(self) -> tuple[Any, ...]:
        return self.env.recv()


class AsyncEnvPool(EnvPool):
    """`batch_size` envs of an envpool in async mode, whose answers come in any order.

    Whole groups are sent and as many rows are received at a time. So while a group lacks a row,
    there are enough envs in flight for another `recv`.
    """

    def __init__(self, env: Any, groups: list["AsyncEnvPool"], lock: threading.Lock) -> None:
        super().__init__(env)
        self.width = env.config["batch_size"]
        self._ids = np.arange(self.width, dtype=np.int32) + len(groups) * self.width
        self._groups, self._lock = groups, lock
        self._rows: Any = None
        self._missing = 0
        groups.append(self)

    def reset(self, seed: int, options: Info | None = None) -> tuple[Nest, Info]:
        self._expect(lambda: reset_some_envs(self.env)(self._ids))
        obs, *_, info = self.receive()
        return obs, info

    def send(self, actions: Nest) -> None:
        self._expect(lambda: self.env.send(actions, self._ids))

    def receive(self) -> tuple[Any, ...]:
        with self._lock:
            while self._missing:
                result = self.env.recv()
                numbers, rows = np.divmod(result[-1]["env_id"], self.width)
                for number in set(numbers.tolist()):
                    group, theirs = self._groups[number], numbers == number
                    group._rows = group._rows or map_nest(np.empty_like, result)
                    assign(group._rows, rows[theirs], take(result, theirs))
                    group._missing -= theirs.sum()
        return self._rows

    def _expect(self, start: Callable[[], None]) -> None:
        with self._lock:
            self._rows, self._missing = None, self.width
            start()


def split(env: Any) -> list[Pool]:
    """The groups that a vector env steps as."""
    if not hasattr(env, "all_env_ids"):  # Only an envpool has these.
        return [Pool(env)]
    if env.config["batch_size"] in (0, env.num_envs):
        return [EnvPool(env)]
    groups: list[AsyncEnvPool] = []
    lock = threading.Lock()
    return [
        AsyncEnvPool(env, groups, lock) for _ in range(env.num_envs // env.config["batch_size"])
    ]
