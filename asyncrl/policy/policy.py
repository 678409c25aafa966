"""A trained policy, for use with no servers and no event loop."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from asyncrl import settings
from asyncrl.config.overrides import merge
from asyncrl.config.planning import build_quietly, specify_model, starts_trained
from asyncrl.config.schema import find_algorithm
from asyncrl.config.trust import check_trained, check_trusted, using
from asyncrl.data import Nest, stack
from asyncrl.envs import contract, masks
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.source import EnvSource
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.models import LanguageModel, Model, OffPolicyModel
from asyncrl.models.config import ModelConfig
from asyncrl.models.inference import Inference
from asyncrl.models.modes import in_mode
from asyncrl.policy.language import LanguagePolicy
from asyncrl.policy.weights import Origin, choose_policy, load_weights, spaces_of
from asyncrl.runs import Run, checkpoints
from asyncrl.runs.files import PathLike
from asyncrl.runs.secrets import reveal
from asyncrl.spaces import OWN, STATE, Spaces, in_use, unstack


class Policy:
    """Takes one observation as the env gives it. `model` is the torch module.

    ```
    obs, info = env.reset()
    policy.reset()                          # for a recurrent model
    action = policy.act(obs, info=info)     # `info` for an action mask that is in it
    ```
    """

    def __init__(self, model: Model, masked: bool = False) -> None:
        self.model, self.masked = model, masked
        self._seeks_mask = False
        self._spaces = Spaces(model.observation_space, model.action_space)
        self._read_actors = contract.reader(model.actor_space, "obs")
        self._read_critics = contract.reader(model.critic_space, "obs")
        device = str(model.returns.mean.device)
        with in_mode(False, model):  # It may be in training, and must stay as it is.
            self._inference = {x: Inference(model, device, x) for x in (True, False)}
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        size = self.model.state_size
        self._memory = {"state": np.zeros((1, size), np.float32)} if size else {}
        if isinstance(self.model, OffPolicyModel):
            env = self.model.env_count.numpy(force=True)[None]
            self._memory |= {"env": env, "episode_step": np.zeros(1, np.int64)}

    def act(self, obs: Nest, deterministic: bool = True, *, info: Any = None) -> Nest:
        """An action that the env accepts."""
        with in_mode(False, self.model):
            outputs = self._inference[bool(deterministic)](self._inputs(obs, info, self.masked))
        if "state" in self._memory:
            self._memory["state"] = outputs["next_state"]
        if "episode_step" in self._memory:
            self._memory["episode_step"] += 1
        return unstack(self.model.action_space, outputs["env_action"])[0]

    def value(self, obs: Nest, *, info: Any = None) -> float:
        """The expected discounted return, in the units of the rewards that the Loop gave."""
        if not self.model.preprocess.serves_critic(obs := self._as_dict(obs)):
            keys = ", ".join(self.model.critic_space.spaces)  # type: ignore[attr-defined]
            raise ValueError(f"The value needs the critic's keys of the observation: {keys}.")
        # A value that is the best of the actions' must leave out the illegal ones.
        inputs = self._inputs(obs, info, self.masked and isinstance(self.model, OffPolicyModel))
        with torch.inference_mode(), in_mode(False, self.model):
            value = self.model.value(self._inference[True].tensors(inputs))
        return value.item() / self.model.reward_scale.item()

    def _as_dict(self, obs: Nest) -> Nest:
        """An agent's own observation got its key only to stand beside `env.state()`."""
        keys = getattr(self.model.observation_space, "spaces", None)
        added = isinstance(keys, dict) and keys.keys() == {OWN, STATE}
        return {OWN: obs} if added and not isinstance(obs, Mapping) else obs

    def _inputs(self, obs: Nest, info: Any, masked: bool) -> dict[str, Nest]:
        model, obs = self.model, self._as_dict(obs)
        try:
            seen = in_use(model.actor_space, self._read_actors(obs))
            if model.critic_space is not model.actor_space and model.preprocess.serves_critic(obs):
                seen |= in_use(model.critic_space, self._read_critics(obs))
            inputs = {"obs": stack([seen]), **self._memory}
            mask = masks.find(obs, info) if masked or self._seeks_mask else None
            if masked and mask is None:
                raise ValueError("This policy needs its action mask. Call it with info=info.")
            if mask is not None:
                inputs[masks.KEY] = masks.read(mask, self._spaces)[None]
        except contract.Breach as breach:
            raise ValueError(f"A policy takes one observation of its env: {breach}.") from None
        return inputs


def make_env(
    run: PathLike, render: bool = False, *, checkpoint: str | int = "last", trust: bool = False
) -> Any:
    """One env as the run saw it, with its wrappers as they were at that checkpoint.

    A vector backend gives a vector of one.
    """
    check_trained(run := Run(run))
    with using(run, trust):
        source = EnvSource(settings.build(EnvConfig, reveal(run.config["env"]), "env"))
        env, _ = source.make(EnvRequest(0, render=render))
    if (wrappers := WrapperState(env)) and (saved := checkpoints.Checkpoints(run.dir)).by_step():
        for state in list(checkpoints.read(saved.find(checkpoint))["wrappers"].values())[:1]:
            wrappers.load_state_dict(state, training=False)
    plain = isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv)
    limit = source.backend.max_steps
    return gymnasium.wrappers.TimeLimit(env, limit) if plain and limit else env


def load(
    run: PathLike, checkpoint: str | int = "last", *, policy: str | None = None, trust: bool = False
) -> Policy:
    """The policy of a run, on the CPU. `checkpoint` is `last`, `best`, a step count or a file.

    If the run has several policies, name one. `trust` lets a pulled run's code be imported.
    """
    check_trained(run := Run(run))
    with using(run, trust):
        return _load(run, checkpoint, policy, trust)


def _load(run: Run, checkpoint: str | int, policy: str | None, trust: bool) -> Any:
    path = checkpoints.Checkpoints(run.dir).find(checkpoint)
    saved = checkpoints.read(path)
    policy = choose_policy(saved, path, policy, "policy=NAME, or in the shell --policy NAME")
    # Classes are named by config.yaml, which can be corrected if they move.
    named = merge(saved["config"], run.config)
    check_trusted(run, named, trust)
    algorithm = find_algorithm(named["algo"]["_target_"])
    movable = {key: named["model"].get(key) for key in ("encoder", "pretrained")}
    values = saved["config"]["model"] | movable
    config, algo = settings.build(ModelConfig, values, "model"), None
    if issubclass(algorithm.Model, OffPolicyModel | LanguageModel):
        values = {key: x for key, x in saved["config"]["algo"].items() if key != "_target_"}
        algo = settings.build(algorithm.Config, values, "algo")
    spaces = spaces_of(saved, policy)
    model_spec = specify_model(algorithm, spaces, config, algo)
    given = starts_trained(saved["config"], policy)
    model = build_quietly(model_spec._replace(starts_trained=given)).eval()
    load_weights(model, saved, Origin(path, policy))
    if isinstance(model, LanguageModel):
        return LanguagePolicy(model, model_spec.algo)
    loaded = Policy(model, policy in (masked := saved["progress"]["masked"]))
    if policy in saved["learner"].get("frozen", ()) and named["env"]["action_mask"]:
        # No batch of its own has shown whether it has masks.
        alike = any(spaces_of(saved, other) == spaces for other in masked)
        loaded.masked = alike or masks.in_observation(spaces.observation)
        loaded._seeks_mask = True
    return loaded
