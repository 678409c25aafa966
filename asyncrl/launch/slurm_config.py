"""The `slurm` settings, and the resources that they ask for."""

import dataclasses
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.settings import build, setting

_OF_THE_LEARNERS = re.compile(
    r"gres.*|.*gpu.*|tres.*|mem.*|constraint|prefer|nodelist|exclusive|partition|nodes|cpus.*"
)
"""The options of sbatch that describe the learners' nodes."""


@dataclass
class SlurmConfig:
    partition: str | None = setting(None, "null is the cluster's default.")
    account: str | None = setting(None, "To charge.")
    nodes: int = setting(1, "Learners and actors are spread over them.", ge=1)
    cpus: int | None = setting(None, "On each node; null is one per actor, server and rank.", ge=1)
    memory_gb: float | None = setting(None, "On each node; null is the cluster's default.", gt=0)
    gpus: int = setting(0, "On each node. Each learner there takes one.", ge=0)
    minutes: int = setting(1440, "The job's time limit. It is requeued until the run ends.", ge=1)
    warning_seconds: int = setting(
        120, "It saves so long before that, or halfway.", ge=1, le=65_535
    )
    setup: list[str] = setting([], "Shell lines that run first, as in ['module load cuda'].")
    options: dict[str, Any] = setting({}, "More options for sbatch, as in +slurm.options.qos=low.")
    pin: dict[str, Any] = setting(
        {}, "The node, from 0, of a server, a shard or a service: +slurm.pin.services.NAME=1."
    )
    actor_partition: str | None = setting(None, "Put the actors there, in a job with no GPUs.")
    actor_nodes: int = setting(1, "The nodes of that job.", ge=1)
    actor_options: dict[str, Any] = setting({}, "Its own options, such as `mem` or `constraint`.")
    max_parallel: int = setting(16, "Trials of a sweep that run at once.", ge=1)
    dry_run: bool = setting(False, "Print the batch script and the plan, and submit nothing.")

    @property
    def gpus_per_node(self) -> int:
        """The GPUs of a node, whether `gpus` or an option of sbatch asks for them."""
        options = self.sbatch_options()
        counts = [gpus_in(options.get("gres", ""))]
        for key, nodes in {"gpus-per-node": 1, "gpus-per-task": 1, "gpus": self.nodes}.items():
            counts += [
                int(x) // nodes for x in re.findall(r"(?:^|[:,])(\d+)(?=,|$)", options.get(key, ""))
            ]
        return max(self.gpus, sum(counts))

    @property
    def memory_bytes(self) -> int | None:
        """The memory of a node, if the settings give it."""
        if found := re.fullmatch(r"(\d+)([KMGT]?)B?", self.sbatch_options().get("mem", "").upper()):
            return int(found[1]) * 1024 ** ("KMGT".index(found[2] or "M") + 1) or None
        return (self.memory_gb and round(self.memory_gb * 1024**3)) or None

    def for_actors(self) -> "SlurmConfig":
        shared = {k: x for k, x in self.options.items() if not _OF_THE_LEARNERS.fullmatch(k)}
        own = dataclasses.replace(self, partition=self.actor_partition, nodes=self.actor_nodes)
        return dataclasses.replace(own, gpus=0, memory_gb=None, options=shared | self.actor_options)

    def sbatch_options(self) -> dict[str, str]:
        """`options`, with the names and the values as sbatch gets them."""
        return {key.replace("_", "-"): str(x) for key, x in self.options.items()}

    def parameters(self, name: str, cpus: int, requeue: bool = True) -> dict[str, object]:
        """The arguments of submitit's executor, for a job with one task on each node."""
        parameters: dict[str, object] = {
            "job_name": re.sub(r"[^\w.-]+", "-", name),
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks_per_node": 1,
            "cpus_per_task": cpus,
            "mem": self.memory_gb and f"{round(self.memory_gb * 1024)}MB",
            "gpus_per_node": self.gpus or None,
            "time": self.minutes,
            "signal_delay_s": min(self.warning_seconds, self.minutes * 30),
            "setup": self.setup,
            "array_parallelism": self.max_parallel,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue" if requeue else "no-requeue": True} | self.options,
            # Some versions of srun do not inherit the job's CPUs.
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],
        }
        for key, value in (parameters | self.options).items():
            if key != "setup" and "\n" in f"{key}{value}":
                raise ConfigError(f"slurm's {key}={value!r} has a line break. Remove it.")
        return {key: value for key, value in parameters.items() if value is not None}


def gpus_in(gres: str) -> int:
    """The GPUs in a list of generic resources, such as `nvme:1,gpu:a100:2`."""
    kinds = [x.split(":") for x in gres.split(",")]
    return sum(int(x[-1]) if x[-1].isdigit() else 1 for x in kinds if x[0].endswith("gpu"))


def program_settings(values: Mapping[str, object], launcher: str) -> SlurmConfig:
    """The checked settings of a Program, which has no actors, no trials and no checkpoints."""
    config = build(SlurmConfig, values, "slurm")
    for key in values:
        if key == "pin":
            raise ConfigError("slurm.pin is for training. For a Program, call program.pin.")
        if key.startswith("actor_") or key == "max_parallel":
            raise ConfigError(f"slurm.{key} is for training, and not for a Program. Remove it.")
    if "requeue" in config.options:
        raise ConfigError("A Program saves nothing to go on from. Remove slurm.options.requeue.")
    if launcher != "slurm" and config.dry_run:
        raise ConfigError('slurm.dry_run needs program.run("slurm").')
    if launcher != "slurm" and values:
        print('The slurm settings have no effect without program.run("slurm").', file=sys.stderr)
    return config
