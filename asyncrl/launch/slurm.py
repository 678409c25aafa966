"""Jobs on SLURM: submitting them through submitit, and asking after them."""

import importlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.internals import sbatch_script
from asyncrl.settings import setting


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
    actor_partition: str | None = setting(None, "Put the actors there, in a job with no GPUs.")
    actor_nodes: int = setting(1, "The nodes of that job.", ge=1)
    max_parallel: int = setting(16, "Trials of a sweep that run at once.", ge=1)
    dry_run: bool = setting(False, "Print the batch script, and submit nothing.")

    def parameters(self, name: str, cpus: int) -> dict[str, Any]:
        """submitit's, for one task on each node."""
        parameters = {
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
            "additional_parameters": {"requeue": True} | self.options,
            # Some versions of srun do not inherit the job's CPUs.
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],
        }
        for key, value in (parameters | self.options).items():
            if key != "setup" and "\n" in f"{key}{value}":
                raise ConfigError(f"slurm's {key}={value!r} has a line break. Remove it.")
        return {key: value for key, value in parameters.items() if value is not None}


def _submitit() -> Any:
    """A plain import would configure logging, which closes every handler of the user's."""
    unset = "SUBMITIT_LOG_LEVEL" not in os.environ
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
    try:
        return importlib.import_module("submitit")
    finally:
        if unset:  # A job would inherit it, and not log that it was requeued.
            del os.environ["SUBMITIT_LOG_LEVEL"]


def batch_script(folder: Path, parameters: dict[str, Any], count: int) -> str:
    """What `submit` would give sbatch. It needs no cluster."""

    class Dry(_submitit().SlurmExecutor):  # type: ignore[misc]
        @classmethod
        def affinity(cls) -> int:
            return 1

    executor = Dry(folder)
    executor.update_parameters(**parameters)
    executor.parameters["map_count"] = count if count > 1 else None
    return sbatch_script(executor)


def submit(
    folder: Path, parameters: dict[str, Any], work: Sequence[Callable[[], Any]]
) -> list[str]:
    """The job id of each piece of work. Several make an array."""
    submitit = _submitit()
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(**parameters)
    try:
        return [job.job_id for job in executor.submit_array(work)]
    except submitit.core.utils.FailedJobError as error:
        raise _rejected(str(error)) from None


def check_accepted(script: str) -> None:
    """Have SLURM judge a job without queueing it."""
    if not shutil.which("sbatch"):
        raise ConfigError(
            "launcher=slurm needs sbatch, which is not on the PATH. Submit from a login node, or "
            "see the script with slurm.dry_run=true."
        )
    result = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if result.returncode:
        raise _rejected(result.stderr)


def state(job: str) -> str | None:
    """Such as `PENDING (Priority)` or `RUNNING (node1)`. None once it has left the queue."""
    if not shutil.which("squeue"):
        return None
    result = _call("squeue", "--noheader", "--array", f"--jobs={job}", "--format=%T %R")
    if result.returncode and "Invalid job id" not in result.stderr:
        raise ConfigError(f"SLURM cannot say whether job {job} is live: {result.stderr.strip()}")
    if not (words := result.stdout.strip().partition("\n")[0].split(maxsplit=1)):
        return None
    return f"{words[0]} ({words[-1].strip('()')})"


def cancel(job: str) -> None:
    if (result := _call("scancel", job)).returncode:
        raise ConfigError(f"Job {job} cannot be cancelled: {result.stderr.strip()}")


def requeue_unless_cancelled() -> bool:
    """For the job that this runs in, once a signal has stopped its work."""
    job = os.environ["SLURM_JOB_ID"]
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"  # One task has the whole array's id.
    facts = _call("scontrol", "show", "job", job).stdout.split()
    wanted = "JobState=RUNNING" in facts or "Reason=TimeLimit" in facts
    return wanted and not _call("scontrol", "requeue", job).returncode


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)


def _rejected(output: str) -> ConfigError:
    reason = "; ".join(output.strip().splitlines())
    choices = (
        _call("sinfo", "--noheader", "--format=%R").stdout.split() if shutil.which("sinfo") else []
    )
    return ConfigError(
        f"SLURM rejected the job: {reason}. Check the slurm settings."
        + (f" The partitions are: {', '.join(choices)}." if choices else "")
    )
