"""Every setting of a run, typed and checked. `parse` makes a `Config` of plain values."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from asyncrl import settings
from asyncrl.actors.evaluator import EvalConfig
from asyncrl.compute import devices
from asyncrl.compute.precision import Precision
from asyncrl.config.callbacks import by_name
from asyncrl.config.policies import parse_policies
from asyncrl.config.subclasses import check_overrides
from asyncrl.envs import info
from asyncrl.envs.config import EnvConfig
from asyncrl.errors import ConfigError
from asyncrl.launch.program import check_name
from asyncrl.launch.slurm_config import SlurmConfig
from asyncrl.learners import (
    Learner,
    OffPolicyLearner,
)
from asyncrl.loops import Loop, MultiAgentLoop, VectorLoop
from asyncrl.loops.callback import Callback
from asyncrl.models.config import ModelConfig
from asyncrl.naming import check_arguments, locate, name_of
from asyncrl.replay import Hindsight, Sampler, Sequences, WithDataset
from asyncrl.replay.config import ReplayConfig
from asyncrl.rpc import Remote
from asyncrl.runs.secrets import hide, reveal
from asyncrl.settings import Target, UnknownKey, setting

DEFAULT_STEPS = 1_000_000
RETURN = "return_mean"
EVAL_RETURN = f"eval/{RETURN}"

Mode = Literal["max", "min"]


def is_of_episodes(metric: str) -> bool:
    """Whether it is a mean over the last `stop.window` training episodes."""
    return metric.partition("/")[0] in (RETURN, "length_mean", "info")


@dataclass
class ActorsConfig:
    processes: int = setting(1, "Actor processes.", ge=1, le=4096)
    loops: int = setting(16, "Envs in each.", ge=1, le=100_000)
    spread: bool = setting(
        False,
        "If there is one process, share its envs among the cores that the other parts leave. "
        "The presets of slow envs set it.",
    )
    groups: int | None = setting(
        None,
        "Groups of them that take turns: vector envs, or calls to a model server. "
        "null is 2, or 1 where a second would not pay.",
        ge=1,
    )


@dataclass
class LearnersConfig:
    count: int = setting(1, "Processes that share each update.", ge=1, le=1024)
    threads: int | None = setting(None, "Threads of an update; null chooses by model.", ge=1)


@dataclass
class FaultsConfig:
    restarts: int = setting(
        3, "Faults of each env or part that are repaired between two checkpoints.", ge=0
    )
    timeout: float | None = setting(
        300.0,
        "Seconds before a call to an env or a service, or a silent part, counts as dead.",
        gt=0,
    )


@dataclass
class NetworkConfig:
    listen: bool = setting(False, "Let actors `join` from other machines.")
    interface: str | None = setting(None, "Such as ib0; null is that of the host's name.")

    def environment(self) -> dict[str, str]:
        names = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
        return dict.fromkeys(names, self.interface) if self.interface else {}


@dataclass
class StopConfig:
    steps: int | None = setting(None, "Env steps. With no limit at all, 1,000,000.", ge=1)
    seconds: float | None = setting(None, "Training time, without start-up.", gt=0)
    score: float | None = setting(None, "The value of `metric` that ends the run.")
    metric: str = setting(RETURN, "Any metric, such as `info/is_success` or `eval/return_mean`.")
    mode: Mode = setting("max", "Whether it must rise to `score`, or fall to it.")
    window: int = setting(
        100, "Training episodes in `return_mean` and in each `info/` metric.", ge=1, le=10**6
    )
    schedule_steps: int | None = setting(None, "Where schedules end; null is `steps`.", ge=1)

    def __post_init__(self) -> None:
        if self.steps is None and self.seconds is None and self.score is None:
            self.steps = DEFAULT_STEPS

    def fraction_done(self, env_steps: int, seconds: float) -> float:
        """For schedules. Steps decide if they can, because time would make runs unrepeatable."""
        steps = self.schedule_steps or self.steps
        done = env_steps / steps if steps else seconds / self.seconds if self.seconds else 0
        return min(done, 1.0)


@dataclass
class CheckpointConfig:
    seconds: float = setting(60.0, "Time between checkpoints. 0 saves after every batch.", ge=0)
    keep: int = setting(3, "How many of the latest to keep, beside the best.", ge=1)
    metric: str = setting(EVAL_RETURN, "The metric that chooses `best.pt`.")
    mode: Mode = setting("max", "Whether its highest value is the best, or its lowest.")


@dataclass
class RunEvalConfig(EvalConfig):
    env: dict[str, Any] | None = setting(
        None, "The `env` settings that differ in evaluation, as in `eval.env.kwargs.level=3`."
    )


@dataclass
class RunConfig:
    dir: str | None = setting(None, "A new or empty folder; null makes one in `runs/`.")
    name: str | None = setting(None, "A label; null names the algorithm and the env.")
    log_seconds: float | None = setting(
        None, "Time between rows of metrics; null grows from 0.2 to 30 with the run.", ge=0
    )
    info_keys: list[str] = setting(
        [info.SUCCESS], "Keys of each episode's last `info`, to log as `info/KEY`."
    )
    include: list[str] = setting([], "Data files that your modules need, as in [maps/*.txt].")
    mlflow: str | None = setting(None, "The URL of an MLflow server to mirror the run to.")
    wandb: str | None = setting(None, "A W&B project, or ENTITY/PROJECT, to mirror the run to.")


@dataclass
class Config:
    algo: Any = None
    """The algorithm's own `Config`."""
    env: EnvConfig = field(default_factory=EnvConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    policies: Any = None
    """None, `shared`, `separate`, or a `PolicyConfig` by name."""
    loop: Any = None
    """A `Target`, or None for the default that suits the env."""
    services: Any = None
    """A `Target` by name."""
    callbacks: Any = None
    """A `Target` by name."""
    actors: ActorsConfig = field(default_factory=ActorsConfig)
    learners: LearnersConfig = field(default_factory=LearnersConfig)
    inference: Literal["auto", "local", "server"] = setting(
        "auto", "A model in each actor, or a server. `auto` serves large models from a GPU."
    )
    model_servers: int = setting(
        1, "For each policy, with the actors dealt out. More make `auto` use them.", ge=1, le=256
    )
    device: str = setting(
        "auto",
        "Of learners and model servers: `cpu`, `cuda` to deal out the GPUs, or one such as "
        "`cuda:1`. `auto` uses a GPU for large models, and in a job that asks for one.",
    )
    compile: Literal["auto"] | bool = setting(
        "auto", "Compile the train and act steps. `auto` does if the run is long enough to gain."
    )
    repeatable: Literal["auto"] | bool = setting(
        "auto",
        "One seed gives the same weights on any layout. `auto` is on unless envs are async or "
        "threaded, or machines can join.",
    )
    precision: Precision = setting(
        "auto",
        "`auto` is `tf32` on a GPU, `bf16` for a large model on a CPU that has it, and otherwise "
        "`float32`.",
    )
    launcher: Literal["local", "inline", "slurm"] = setting(
        "local", "A process for each part, all of them in this one, or a job on a cluster."
    )
    transport: Literal["zeromq", "moolib"] = setting(
        "zeromq", "What carries calls between processes."
    )
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    stop: StopConfig = field(default_factory=StopConfig)
    eval: RunEvalConfig = field(default_factory=RunEvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run: RunConfig = field(default_factory=RunConfig)
    seed: int = setting(0, "Every other seed comes from this one.", ge=0)
    init_from: str | None = setting(None, "A run or checkpoint whose weights to start from.")

    def __post_init__(self) -> None:
        devices.check_name(self.device)
        if ":" in self.device and self.learners.count > 1:
            raise ConfigError(
                f"device={self.device} is one GPU, and each of learners.count="
                f"{self.learners.count} needs its own. Use device={devices.kind_of(self.device)}, "
                "and choose among the GPUs with CUDA_VISIBLE_DEVICES."
            )

    def deciding_metrics(self) -> dict[str, str]:
        """By setting, the metrics other than the defaults that stop the run or choose `best.pt`."""
        stop, best = self.stop, self.checkpoint
        stops = stop.score is not None and stop.metric != RETURN
        named = {"stop.metric": stop.metric} if stops else {}
        return named | ({"checkpoint.metric": best.metric} if best.metric != EVAL_RETURN else {})

    def evaluation_callbacks(self) -> list[str]:
        hooks = {name: x.cls.on_evaluation for name, x in self.callbacks.items()}
        return [name for name, hook in hooks.items() if hook is not Callback.on_evaluation]

    def info_keys(self) -> tuple[str, ...]:
        """The keys in `run.info_keys`, and any that a deciding metric needs."""
        names = [name.removeprefix("eval/") for name in self.deciding_metrics().values()]
        needed = [x.removeprefix(info.PREFIX) for x in names if x.startswith(info.PREFIX)]
        return tuple(dict.fromkeys([*self.run.info_keys, *needed]))


def parse(values: Mapping[str, Any]) -> tuple[type[Learner], Config]:
    """The algorithm's class, and the checked settings."""
    values = reveal(dict(values))
    own = dict(values.get("algo") or {})
    algorithm = find_algorithm(own.pop("_target_", None))
    check_overrides(algorithm)
    try:
        config = settings.build(Config, values)
        config.algo = settings.build(algorithm.Config, own, "algo")
    except UnknownKey as error:
        known = [*settings.keys(Config), *settings.keys(algorithm.Config, "algo.")]
        raise UnknownKey(error.key, None, [*known, "loop._target_"]) from None
    if (loop := config.loop or None) is not None:
        loop = {"_target_": "asyncrl.Loop", **loop} if isinstance(loop, Mapping) else loop
        loop = _subclass(loop, "loop", Loop, VectorLoop, MultiAgentLoop)
    config.loop, config.policies = loop, parse_policies(config.policies)
    config.replay.sampler = _parse_sampler(config, issubclass(algorithm, OffPolicyLearner))
    if not isinstance(services := config.services or {}, Mapping):
        raise ConfigError("services go by name. Write +services.NAME._target_=my_module.MyRemote.")
    config.services = {}
    for name, service in services.items():
        check_name(str(name))
        config.services[str(name)] = _subclass(service, f"services.{name}", Remote)
    callbacks = by_name(config.callbacks).items()
    config.callbacks = {k: _callback(x, f"callbacks.{k}") for k, x in callbacks if x is not None}
    return algorithm, config


def _callback(values: Any, key: str) -> Target:
    target = _subclass(values, key, Callback)
    check_arguments(target.cls.__init__, target.kwargs, key, positional=1)
    return target


def _parse_sampler(config: Config, off_policy: bool) -> Target | None:
    """`replay.her` and a recurrent model each imply a class."""
    given, her, recurrent = config.replay.sampler, config.replay.her, config.model.recurrent
    implied = Hindsight if her else Sequences if recurrent and off_policy else None
    if not (given or implied):
        return None
    if not given or isinstance(given, Mapping):
        given = {"_target_": implied, **(given or {})}
    sampler = _subclass(given, "replay.sampler", Hindsight if her else Sampler)
    if recurrent and issubclass(sampler.cls, Hindsight | WithDataset):
        raise ConfigError(f"{sampler.cls.__name__} has no sequences. Set model.recurrent=false.")
    return sampler


def unparse(algorithm: type, config: Config) -> dict[str, Any]:
    """The content of config.yaml."""
    algo = Target(algorithm, dict(vars(config.algo)))
    return hide(settings.plain(dataclasses.replace(config, algo=algo)))


def find_algorithm(target: object) -> type[Learner]:
    algorithm = locate(target, "algo._target_")
    _check_base(algorithm, "algo", Learner)
    return algorithm


def _subclass(values: Any, key: str, *bases: type) -> Target:
    target = Target.parse(values, key)
    _check_base(target.cls, key, *bases)
    check_overrides(target.cls)
    return target


def _check_base(cls: type, key: str, *bases: type) -> None:
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        names = " or ".join(f"asyncrl.{base.__name__}" for base in bases)
        raise ConfigError(f"{key}._target_={name_of(cls)} must be a subclass of {names}.")
