"""Saves what an env's wrappers have learned, such as running means, for resumes and evaluation."""

import contextlib
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from asyncrl.attributes import Attributes, is_users
from asyncrl.attributes.kinds import home_of
from asyncrl.data import Nest
from asyncrl.envs.backends import AnyEnv
from asyncrl.errors import ConfigError
from asyncrl.rpc.remote import has_state

_LIBRARIES = "asyncrl", "gymnasium", "gym", "pettingzoo"
_OF_EVERY_WRAPPER = {"env", "aec_env", "_cached_spec", "_saved_kwargs"}


class WrapperState:
    """Saves a wrapper's own `state_dict` if it has one, and otherwise its changed attributes.

    For the wrappers that come with the env libraries, only running statistics are saved.
    """

    def __init__(self, env: AnyEnv) -> None:
        """`env` must be newly made."""
        self.changed = 0
        """The number of the latest change that a callback has made to this env."""
        self._wrappers: dict[str, tuple[AnyEnv, Attributes | None]] = {}
        counts = Counter[str]()
        for wrapper in _wrappers_of(env):
            cls, names = type(wrapper), vars(wrapper)
            kept = [k for k, x in names.items() if type(x).__name__ == "RunningMeanStd"]
            own = home_of(cls) not in _LIBRARIES
            if has_state(cls) or own or kept:
                left_out = _OF_EVERY_WRAPPER if own else names.keys() - kept
                counts[cls.__name__] += 1
                attributes = None
                if not has_state(cls):
                    attributes = Attributes(wrapper, left_out, trusted=is_users(cls))
                self._wrappers[f"{cls.__name__} {counts[cls.__name__]}"] = wrapper, attributes
        base = getattr(env, "unwrapped", env)
        self._inner = list(map(WrapperState, base.envs)) if isinstance(base, SyncVectorEnv) else []

    def __bool__(self) -> bool:
        return bool(self._wrappers) or any(self._inner)

    def state_dict(self) -> dict[str, Nest]:
        own = {name: _state_of(*each) for name, each in self._wrappers.items()}
        state: dict[str, Nest] = {"changed": self.changed} if self.changed else {}
        return state | {"wrappers": own, "envs": [x.state_dict() for x in self._inner if x]}

    def load_state_dict(self, state: dict[str, Nest], training: bool) -> None:
        """Without `training`, Gymnasium's normalisers stop learning, and random generators are not
        loaded, since every env of an evaluation would then draw the same numbers."""
        # An evaluation may have other wrappers on purpose, by `eval.env`.
        for name in state["wrappers"].keys() - self._wrappers.keys() if training else ():
            if not isinstance(learned := state["wrappers"][name], dict) or learned:
                warnings.warn(
                    f"What the wrapper {name.rpartition(' ')[0]} had learned is left out, because "
                    "the env no longer has a wrapper of that name.",
                    stacklevel=1,
                )
        for name in self._wrappers.keys() & state["wrappers"].keys():
            (wrapper, attributes), saved = self._wrappers[name], state["wrappers"][name]
            if attributes:  # A vector env of another size has other arrays by row.
                saved = {k: x for k, x in saved.items() if training or "generator" not in x}
                attributes.load(saved, by_row=isinstance(wrapper, VectorWrapper))
            else:
                wrapper.load_state_dict(saved)
            if not training and hasattr(type(wrapper), "update_running_mean"):
                wrapper.update_running_mean = False
        for inner, saved in zip(self._inner, itertools.cycle(state["envs"])):
            inner.load_state_dict(saved, training)


def check_reachable(env: AnyEnv) -> None:
    base = getattr(env, "unwrapped", env)
    if not isinstance(base, AsyncVectorEnv):
        return
    if any(base.call("has_wrapper_attr", "obs_rms")):
        raise ConfigError(
            "NormalizeObservation is inside an AsyncVectorEnv, where its statistics cannot be "
            "saved. Wrap the whole in gymnasium.wrappers.vector.NormalizeObservation, or remove "
            "it: model.normalize_obs does the same."
        )
    with contextlib.closing(base.env_fns[0]()) as inner:
        names = [name.rpartition(" ")[0] for name in WrapperState(inner)._wrappers]
    if names:
        warnings.warn(
            f"What {' and '.join(names)} may learn is not saved, since it is inside an "
            "AsyncVectorEnv. Give asyncrl the single env, or use a SyncVectorEnv.",
            stacklevel=1,
        )


def _state_of(wrapper: AnyEnv, attributes: Attributes | None) -> Nest:
    """What cannot be saved is refused, or only warned of if the user cannot edit the wrapper."""
    if not attributes:
        return wrapper.state_dict()
    return attributes.state_dict(None if is_users(type(wrapper)) else warnings.warn)["changed"]


def _wrappers_of(env: AnyEnv) -> Iterator[AnyEnv]:
    """The env's Gymnasium, gym or PettingZoo wrappers, outermost first."""
    while "env" in getattr(env, "__dict__", ()):
        if any("Wrapper" in cls.__name__ for cls in type(env).__mro__):
            yield env
        elif not type(env).__module__.startswith(("asyncrl.", "pettingzoo.")):
            return
        env = env.env
