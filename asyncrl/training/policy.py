"""A trained policy, for use with no servers and no event loop."""

import os
from typing import Any

import torch

from asyncrl import settings
from asyncrl.data import Nest, stack
from asyncrl.envs import contract
from asyncrl.models import Model
from asyncrl.models.config import ModelConfig
from asyncrl.models.inference import Inference
from asyncrl.models.model import ModelSpec
from asyncrl.runs import Run, checkpoints
from asyncrl.spaces import Spaces, unstack
from asyncrl.training.config import find_algorithm
from asyncrl.training.plan import build_quietly, load_weights


class Policy:
    """Takes one observation as the env gives it. `model` is the torch module."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._read = contract.reader(model.observation_space, "obs")
        self._inference = {each: Inference(model, deterministic=each) for each in (True, False)}

    def act(self, obs: Any, deterministic: bool = True) -> Any:
        """An action that the env accepts."""
        outputs = self._inference[bool(deterministic)](self._inputs(obs))
        return unstack(self.model.action_space, outputs["env_action"])[0]

    def value(self, obs: Any) -> float:
        """The expected discounted return, in the units of the rewards that the Loop gave."""
        with torch.inference_mode():
            value = self.model.value(self._inference[True].tensors(self._inputs(obs)))
        return value.item() / self.model.reward_scale

    def _inputs(self, obs: Any) -> dict[str, Nest]:
        try:
            return {"obs": stack([self._read(obs)])}
        except contract.Breach as breach:
            raise ValueError(f"A policy takes one observation of its env, but {breach}.") from None


def load(run: str | os.PathLike[str], checkpoint: str | int = "last") -> Policy:
    """The policy of a run, on the CPU. `checkpoint` is `last`, `best`, a step count or a file."""
    path = checkpoints.Checkpoints(Run(run).dir).find(checkpoint)
    saved = checkpoints.read(path)
    algorithm = find_algorithm(Run(run).config.get("algo", {}).get("_target_"))
    config = settings.build(ModelConfig, saved["config"]["model"], "model")
    model = build_quietly(ModelSpec(algorithm.Model, Spaces.from_plain(saved["spaces"]), config))
    load_weights(model, saved, path)
    return Policy(model)
