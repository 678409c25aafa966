"""A trained policy, for use with no servers and no event loop."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch

from asyncrl import settings
from asyncrl.data import Nest, stack
from asyncrl.envs import contract, masks
from asyncrl.envs.backends import Order
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.source import EnvSource
from asyncrl.models import Model
from asyncrl.models.config import ModelConfig
from asyncrl.models.inference import Inference
from asyncrl.models.model import ModelSpec
from asyncrl.runs import Run, checkpoints
from asyncrl.spaces import Spaces, unstack
from asyncrl.training.config import find_algorithm
from asyncrl.training.overrides import merge
from asyncrl.training.plan import build_quietly, load_weights


class Policy:
    """Takes one observation as the env gives it. `model` is the torch module.

    obs, info = env.reset()
    policy.reset()                          # for a recurrent model
    action = policy.act(obs, info=info)     # `info` for an action mask that is in it
    """

    def __init__(self, model: Model, masked: bool = False) -> None:
        self.model, self.masked = model, masked
        self._spaces = Spaces(model.observation_space, model.action_space)
        self._read = contract.reader(model.observation_space, "obs")
        self._inference = {each: Inference(model, deterministic=each) for each in (True, False)}
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        size = self.model.state_size
        self._memory = {"state": np.zeros((1, size), np.float32)} if size else {}

    def act(self, obs: Any, deterministic: bool = True, *, info: Any = None) -> Any:
        """An action that the env accepts."""
        inputs = self._inputs(obs)
        if self.masked:
            if (mask := masks.find(obs, info)) is None:
                raise ValueError("This policy needs its action mask. Call act(obs, info=info).")
            with _as_value_error():
                inputs[masks.KEY] = masks.read(mask, self._spaces)[None]
        outputs = self._inference[bool(deterministic)](inputs)
        if self._memory:
            self._memory = {"state": outputs["next_state"]}
        return unstack(self.model.action_space, outputs["env_action"])[0]

    def value(self, obs: Any) -> float:
        """The expected discounted return, in the units of the rewards that the Loop gave."""
        with torch.inference_mode():
            value = self.model.value(self._inference[True].tensors(self._inputs(obs)))
        return value.item() / self.model.reward_scale

    def _inputs(self, obs: Any) -> dict[str, Nest]:
        with _as_value_error():
            return {"obs": stack([self._read(obs)]), **self._memory}


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except contract.Breach as breach:
        raise ValueError(f"A policy takes one observation of its env, but {breach}.") from None


def make_env(run: str | os.PathLike[str], render: bool = False) -> Any:
    """One env as the run saw it, with its wrappers. A vector backend gives a vector of one."""
    source = EnvSource(settings.build(EnvConfig, Run(run).config["env"], "env"))
    env, _ = source.make(Order(0, render=render))
    plain = isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv)
    limit = source.backend.max_steps
    return gymnasium.wrappers.TimeLimit(env, limit) if plain and limit else env


def load(run: str | os.PathLike[str], checkpoint: str | int = "last") -> Policy:
    """The policy of a run, on the CPU. `checkpoint` is `last`, `best`, a step count or a file."""
    path = checkpoints.Checkpoints(Run(run).dir).find(checkpoint)
    saved = checkpoints.read(path)
    # Classes are named by config.yaml, which can be corrected if they move.
    named = merge(saved["config"], Run(run).config)
    algorithm = find_algorithm(named["algo"]["_target_"])
    values = saved["config"]["model"] | {"encoder": named["model"].get("encoder")}
    config = settings.build(ModelConfig, values, "model")
    model = build_quietly(ModelSpec(algorithm.Model, Spaces.from_plain(saved["spaces"]), config))
    load_weights(model, saved, path)
    return Policy(model, saved["progress"].get("masked", False))
