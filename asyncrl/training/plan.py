"""A checked config, with every `auto` decided. Whatever can be refused is refused here."""

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.launch.part import failed
from asyncrl.learners.learner import DEFAULT_MODULE
from asyncrl.loops import Loop, VectorLoop
from asyncrl.loops.crew import Scene
from asyncrl.loops.video import check_can_write
from asyncrl.models.config import ModelConfig
from asyncrl.models.model import Model, ModelSpec
from asyncrl.models.observations import has_images
from asyncrl.rpc import Handle
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.settings import Target
from asyncrl.spaces import Spaces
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
    spec = ModelSpec(algorithm.Model, spaces, config.model)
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
    plan = Plan(
        algorithm,
        config,
        scene,
        config.run.name or f"{algorithm.__name__.lower()}-{source.name}",
        width,
        max(config.actors.loops // width, 1) * width,
        math.ceil(config.algo.batch_size / (config.algo.rollout * width)),
        inference,
        device,
        config.learners.threads or (cpus() if parameters > _PARAMETERS_FOR_THREADS else 1),
        unparse(algorithm, config),
        list(source.notes),
    )
    if config.model.cnn != ModelConfig.cnn and not has_images(spaces.observation):
        plan.notes.append("model.cnn has no effect: no observation is an image of 36x36 or more.")
    if (size := plan.fragments_per_batch * config.algo.rollout * width) != config.algo.batch_size:
        envs = f" from {width} envs" if width > 1 else ""
        plan.notes.append(
            f"A batch is whole fragments of algo.rollout={config.algo.rollout}{envs}, so it has "
            f"{size} steps and not algo.batch_size={config.algo.batch_size}."
        )
    return plan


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
