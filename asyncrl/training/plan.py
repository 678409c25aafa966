"""A checked config, with every `auto` decided. Whatever can be refused is refused here."""

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete

from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.launch.part import failed
from asyncrl.learners import OffPolicyLearner
from asyncrl.learners.learner import DEFAULT_MODULE
from asyncrl.loops import Loop, VectorLoop
from asyncrl.loops.crew import Scene
from asyncrl.loops.video import check_can_write
from asyncrl.models import OffPolicyModel
from asyncrl.models.actions import is_bounded
from asyncrl.models.config import ModelConfig
from asyncrl.models.model import Model, ModelSpec
from asyncrl.models.observations import has_images
from asyncrl.replay import memory
from asyncrl.replay.config import ReplayConfig
from asyncrl.rpc import Handle
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.settings import Target
from asyncrl.spaces import Spaces, blank
from asyncrl.training.config import ActorsConfig, Config, parse, unparse

# Below these sizes a model gains less from more threads, or from a GPU, than their hand-offs cost.
_PARAMETERS_FOR_THREADS = 100_000
_PARAMETERS_FOR_GPU = 500_000


@dataclass
class Plan:
    algorithm: Any
    config: Config
    scene: Scene
    name: str
    width: int
    """Envs in each Loop."""
    envs_per_actor: int
    fragments_per_batch: int
    inference: str
    device: str
    threads: int
    values: dict[str, Any]
    """The content of config.yaml. Only the process that was given the classes can name them."""
    notes: list[str] = field(default_factory=list)

    @property
    def off_policy(self) -> bool:
        return issubclass(self.algorithm, OffPolicyLearner)

    @property
    def env_count(self) -> int:
        return self.config.actors.processes * self.envs_per_actor

    @property
    def lead(self) -> int:
        """Rounds that actors may be ahead. Unless set, enough for two fragments from each Loop."""
        enough = math.ceil(2 * self.env_count / self.width / self.fragments_per_batch)
        return enough if self.config.algo.max_lag is None else self.config.algo.max_lag

    @property
    def capacity(self) -> int:
        images = has_images(self.scene.model.spaces.observation)
        return self.config.replay.capacity or (100_000 if images else 1_000_000)

    def check_fits(self, checkpoint: Checkpoint, path: Path, whole: bool = True) -> None:
        """Refuse weights of another env or model. Unless `whole`, heads may come and go."""
        spaces = self.scene.model.spaces
        for name, theirs, ours in zip(
            Spaces._fields, Spaces.from_plain(checkpoint["spaces"]), spaces, strict=True
        ):
            if theirs != ours:
                raise ConfigError(
                    f"{path} was trained with the {name} space {theirs}, but "
                    f"{self.scene.source.name} has {ours}."
                )
        theirs, ours = checkpoint["config"]["model"], self.values["model"]
        changed = [
            f"model.{key}={str(x).replace(' ', '')}"
            for key, x in theirs.items()
            if ours[key] != x and key not in ("log_std", "encoder")
        ]
        if changed:
            raise ConfigError(f"{path} has another model. To use it, set {' '.join(changed)}.")
        fresh, unused = load_weights(build_quietly(self.scene.model), checkpoint, path, whole)
        for keys, verb in [(fresh, "start afresh"), (unused, "are left out")]:
            if keys:
                self.notes.append(f"The weights {', '.join(keys)} {verb}.")


def make_plan(values: Mapping[str, Any], *, for_training: bool = True) -> Plan:
    algorithm, config = parse(values)
    source = EnvSource(config.env)
    try:
        spaces = source.probe(render=config.eval.video)
    except ConfigError:
        raise
    except Exception as error:
        raise failed(f"The constructor of {source.name}", error) from None
    if config.eval.video:
        check_can_write(Path("any.mp4"))
        if not config.eval.every and for_training:
            raise ConfigError("eval.video films periodic evaluations. Also set eval.every.")
    if needs := algorithm.Model.needs(spaces.action):
        others = {Discrete: "algo=dqn or ", Box: "algo=sac or " * is_bounded(spaces.action)}
        raise ConfigError(
            f"{algorithm.__name__.lower()} needs {needs}, but {source.name} has {spaces.action}. "
            f"Use {others.get(type(spaces.action), '')}algo=ppo."
        )
    spec = model_spec(algorithm, spaces, config.model, config.algo)
    model = build_quietly(spec)
    if config.model.recurrent and not model.state_size:
        raise ConfigError(f"{spec.cls.__name__} has no state, so it needs model.recurrent=false.")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    scene = Scene(
        source,
        spec._replace(state_size=model.state_size),
        _choose_loop(config.loop, source),
        {name: Handle(service_part(name), x.cls) for name, x in config.services.items()},
        config.faults.timeout if config.launcher != "inline" else None,
    )
    device = _choose_device(config.device, parameters) if for_training else "cpu"
    inference = config.inference
    if inference == "auto":
        inference = "server" if device == "cuda" else "local"
    width = _choose_width(config.actors, source)
    key = "train_every" if issubclass(algorithm, OffPolicyLearner) else "batch_size"
    wanted = getattr(config.algo, key)
    plan = Plan(
        algorithm,
        config,
        scene,
        config.run.name or f"{algorithm.__name__.lower()}-{source.name}",
        width,
        max(config.actors.loops // width, 1) * width,
        math.ceil(wanted / (config.algo.rollout * width)),
        inference,
        device,
        config.learners.threads or (cpus() if parameters > _PARAMETERS_FOR_THREADS else 1),
        unparse(algorithm, config),
        list(source.notes),
    )
    if config.model.cnn != ModelConfig.cnn and not has_images(spaces.observation):
        plan.notes.append("model.cnn has no effect: no observation is an image of 36x36 or more.")
    if (size := plan.fragments_per_batch * config.algo.rollout * width) != wanted:
        envs = f" from {width} envs" if width > 1 else ""
        plan.notes.append(
            f"A {'round' if plan.off_policy else 'batch'} is whole fragments of algo.rollout="
            f"{config.algo.rollout}{envs}, so it has {size} steps and not algo.{key}={wanted}."
        )
    if for_training:
        _check_replay(plan)
    return plan


def model_spec(algorithm: Any, spaces: Spaces, config: ModelConfig, algo: Any) -> ModelSpec:
    explores = issubclass(algorithm.Model, OffPolicyModel)
    if issubclass(algorithm, OffPolicyLearner) and not explores:
        raise ConfigError(
            f"{algorithm.__name__}.Model must be a subclass of asyncrl.OffPolicyModel, "
            f"but is {algorithm.Model.__name__}."
        )
    return ModelSpec(algorithm.Model, spaces, config, algo=algo if explores else None)


def _check_replay(plan: Plan) -> None:
    config, capacity, spaces = plan.config, plan.capacity, plan.scene.model.spaces
    if not plan.off_policy:
        if changed := [k for k, x in vars(config.replay).items() if x != getattr(ReplayConfig, k)]:
            raise ConfigError(
                f"{plan.algorithm.__name__} is on-policy and keeps no replay buffer. "
                f"Remove replay.{changed[0]}."
            )
        return
    algo = config.algo
    if algo.learning_starts > capacity:
        raise ConfigError(
            f"algo.learning_starts={algo.learning_starts:,} steps can never be in a buffer of "
            f"replay.capacity={capacity:,}. Lower the first or raise the second."
        )
    if (ahead := (plan.lead + 1) * plan.fragments_per_batch * algo.rollout * plan.width) > capacity:
        raise ConfigError(
            f"Actors may be {ahead:,} steps ahead, which would overwrite steps before their turn "
            f"in replay.capacity={capacity:,}. Raise that, or lower algo.max_lag or "
            "algo.train_every."
        )
    stacked = (config.env.frame_stack or (4 if plan.scene.source.backend.atari else 1)) > 1
    each = memory.step_bytes(blank(spaces.observation), blank(spaces.action), stacked)
    advice = " If observations are stacks, let env.frame_stack make them."
    images = has_images(spaces.observation)
    memory.check_fits(capacity, each, "replay.capacity", advice * (images and not stacked))
    if config.stop.steps and config.stop.steps <= algo.learning_starts:
        plan.notes.append(
            f"Nothing will be learned: stop.steps is within algo.learning_starts="
            f"{algo.learning_starts:,}."
        )


def _choose_loop(loop: Target | None, source: EnvSource) -> Target:
    if loop is None:
        return Target(VectorLoop if source.vector else Loop, {})
    if source.vector and not issubclass(loop.cls, VectorLoop):
        raise ConfigError(
            f"{source.name} steps many envs at once, so {loop.cls.__name__} must be an "
            "asyncrl.VectorLoop. For single envs, use env.backend=gymnasium."
        )
    if not source.vector and issubclass(loop.cls, VectorLoop):
        raise ConfigError(
            f"{loop.cls.__name__} needs a vector env. Set env.backend to vector or envpool."
        )
    return loop


def _choose_width(actors: ActorsConfig, source: EnvSource) -> int:
    """The envs of one Loop. Groups are equal, so there may be fewer than were asked for."""
    if not source.vector:
        return 1
    groups = max(n for n in range(1, min(actors.groups, actors.loops) + 1) if not actors.loops % n)
    return source.fixed_width or actors.loops // groups


def service_part(name: str) -> str:
    return f"services.{name}"


def build_quietly(model: ModelSpec) -> Model:
    """A model that leaves the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        return model.build()


def weights_of(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    return checkpoint["learner"]["modules"][DEFAULT_MODULE]


def load_weights(model: Model, checkpoint: Checkpoint, path: Path, whole: bool = True) -> Any:
    """Gives the keys that only the model has, and those that only the checkpoint has."""
    try:
        return model.load_state_dict(weights_of(checkpoint), strict=whole)
    except RuntimeError as error:
        raise ConfigError(
            f"{path} does not fit the model: {' '.join(str(error).split())[:400]}"
        ) from None


def cpus() -> int:
    """Those that this process may use, which in a container can be far fewer than it sees."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count or 1, math.ceil(int(quota) / int(period)))
    return count or 1


def _choose_device(wanted: str, parameters: int) -> str:
    if wanted == "auto":
        return "cuda" if parameters > _PARAMETERS_FOR_GPU and torch.cuda.is_available() else "cpu"
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"device=cuda needs a GPU, but torch {torch.__version__} finds none. Use device=cpu."
        )
    return wanted
