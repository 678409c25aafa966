"""`asyncrl.load`, the `Policy` that it returns, and `asyncrl.make_env`. With these, a user runs a
trained policy in plain code, with no servers and no event loop."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import ArrayLike

from asyncrl import settings
from asyncrl.config.overrides import merge
from asyncrl.config.schema import find_algorithm
from asyncrl.config.trust import check_trained, check_trusted, using
from asyncrl.data import Nest, length
from asyncrl.envs import contract, masks
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.source import EnvSource
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.models import LanguageModel, Model, OffPolicyModel, QActorCritic
from asyncrl.models.config import ModelConfig
from asyncrl.models.inference import Acting, Inference
from asyncrl.models.modes import in_mode
from asyncrl.planning.planner import build_quietly, specify_model, starts_trained
from asyncrl.policy.distribution import ActionDistribution
from asyncrl.policy.inputs import EpisodeMemory, ObservationReader, read_flags
from asyncrl.policy.language import LanguagePolicy
from asyncrl.policy.weights import Origin, choose_policy, load_weights, spaces_of
from asyncrl.runs import Run, checkpoints
from asyncrl.runs.files import PathLike
from asyncrl.runs.secrets import reveal
from asyncrl.spaces import Spaces, unstack

Info = Mapping[str, object]


class Policy:
    """Takes observations as the env gives them. `model` is the torch module.

    ```
    obs, info = env.reset()
    policy.reset()                          # for a recurrent model
    action = policy.act(obs, info=info)     # `info` for an action mask that is in it
    ```

    The methods that end in `_batch` take a row for each env, as a vector env gives them.
    """

    def __init__(self, model: Model, masked: bool = False) -> None:
        self.model, self.masked = model, masked
        self._seeks_mask = False
        self._spaces = Spaces(model.observation_space, model.action_space)
        self._reader, self._memory = ObservationReader(model), EpisodeMemory(model)
        device = str(model.returns.count.device)
        with in_mode(False, model):  # It may be in training, and must stay as it is.
            self._inference = {x: Inference(model, Acting(device, x)) for x in (True, False)}

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Forget every episode so far, or those of a batch's rows for which `rows` is true."""
        self._memory.reset(rows)

    def act(self, obs: Nest, deterministic: bool = True, *, info: Info | None = None) -> Nest:
        """An action that the env accepts."""
        inputs = self._inputs(obs, info, self.masked, batch=False, final=None)
        return unstack(self.model.action_space, self._act(inputs, deterministic))[0]

    def act_batch(
        self,
        obs: Nest,
        deterministic: bool = True,
        *,
        info: Info | None = None,
        final: ArrayLike | None = None,
    ) -> Nest:
        """Actions that a vector env accepts.

        `final` is true for each row whose observation is the last of an episode, which a vector
        env shows before it resets. Such a row needs no legal action, and is then `reset`.
        """
        inputs = self._inputs(obs, info, self.masked, batch=True, final=final)
        action = self._act(inputs, deterministic)
        if final is not None:
            self.reset(final)
        return action

    def value(self, obs: Nest, *, info: Info | None = None) -> float:
        """The expected discounted return, in the units of the rewards that the Loop gave."""
        return self._value(obs, info, batch=False, final=None).item()

    def value_batch(
        self, obs: Nest, *, info: Info | None = None, final: ArrayLike | None = None
    ) -> np.ndarray:
        """The `value` of each row."""
        return self._value(obs, info, batch=True, final=final)

    def distribution(self, obs: Nest, *, info: Info | None = None) -> ActionDistribution:
        """What `act` would sample from. Unlike `act`, it leaves a recurrent state as it is."""
        inputs = self._inputs(obs, info, self.masked, batch=False, final=None)
        return self._distribution(inputs, rows=None)

    def distribution_batch(
        self, obs: Nest, *, info: Info | None = None, final: ArrayLike | None = None
    ) -> ActionDistribution:
        """The `distribution` of each row."""
        inputs = self._inputs(obs, info, self.masked, batch=True, final=final)
        return self._distribution(inputs, length(inputs["obs"]))

    def _act(self, inputs: dict[str, Nest], deterministic: bool) -> Nest:
        with in_mode(False, self.model):
            outputs = self._inference[bool(deterministic)].act(inputs)
        self._memory.advance(inputs, outputs)
        return outputs["env_action"]

    def _value(
        self, obs: Nest, info: Info | None, batch: bool, final: ArrayLike | None
    ) -> np.ndarray:
        # A value that is the best of the actions' must leave out the illegal ones.
        masked = self.masked and isinstance(self.model, OffPolicyModel)
        inputs = self._inputs(obs, info, masked, batch, final)
        if not self.model.preprocess.serves_critic(inputs["obs"]):
            keys = ", ".join(self.model.critic_space.spaces)  # type: ignore[attr-defined]
            raise ValueError(f"The value needs the critic's keys of the observation: {keys}.")
        with torch.inference_mode(), in_mode(False, self.model):
            value = self.model.value(self._inference[True].tensors(inputs))
        return value.double().numpy(force=True) / self.model.reward_scale.item()

    def _distribution(self, inputs: dict[str, Nest], rows: int | None) -> ActionDistribution:
        _check_distribution(model := self.model)
        with torch.no_grad(), in_mode(False, model):
            raw = model.distribution(self._inference[True].tensors(inputs))
        return ActionDistribution(raw, model.action_space, model.to_env, rows)

    def _inputs(
        self, obs: Nest, info: Info | None, masked: bool, batch: bool, final: ArrayLike | None
    ) -> dict[str, Nest]:
        seen = self._reader.batch(obs) if batch else self._reader.one(obs)
        inputs = {"obs": seen, **self._memory.inputs(rows := length(seen))}
        playing = np.ones(rows, bool) if final is None else ~read_flags(final, rows, "final")
        mask = masks.find(obs, info or {}) if masked or self._seeks_mask else None
        if masked and mask is None and playing.any():
            raise ValueError("This policy needs its action mask. Call it with info=info.")
        try:
            if mask is not None:
                legal = masks.read(mask, self._spaces, playing if batch else None)
                inputs[masks.KEY] = legal.reshape(rows, -1)
            elif masked:
                inputs[masks.KEY] = masks.read_final(obs, {}, self._spaces, (rows,))
        except contract.Breach as breach:
            hint = " For rows whose episode has ended, pass final=terminated | truncated." * batch
            raise ValueError(f"The policy cannot use its mask: {breach}.{hint}") from None
        return inputs


def _check_distribution(model: Model) -> None:
    """Refuse an inherited `distribution` that may not be what the model's own `act` samples."""
    inherited = next(cls for cls in type(model).__mro__ if "distribution" in vars(cls))
    if inherited in (Model, QActorCritic):  # They have none, and say so.
        return
    for name in ("act", "explore"):
        if getattr(type(model), name, None) is not getattr(inherited, name, None):
            raise NotImplementedError(
                f"{type(model).__name__} overrides {name}, so it must define distribution(inputs) "
                "too. If it samples as before, return super().distribution(inputs)."
            )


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
