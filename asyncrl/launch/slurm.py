"""Jobs on SLURM: submitting them through submitit, and asking after them."""

import contextlib
import importlib
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from asyncrl.errors import ConfigError
from asyncrl.internals import sbatch_script
from asyncrl.launch.slurm_config import SlurmConfig, gpus_in

_TRIES = 4
_SECONDS_PER_TRY = 30
_OF_AN_ALLOCATION = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI|PMIX)_.*|SUBMITIT_(EXECUTOR|FOLDER)|(CUDA|ROCR)_VISIBLE_DEVICES"
)
_OF_THE_CLUSTER = "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"
_NODE_LINE = re.compile(r"^(\S+) (\S+) (\d+) (\d+) (\S+)", re.MULTILINE)
_UNSET_MEMORY = "1"
"""What SLURM lists for a node whose memory its administrator has not given."""


class NodeSize(NamedTuple):
    cpus: int
    memory_bytes: int
    """It is 0 if SLURM does not know."""
    gpus: int


class Partition(NamedTuple):
    name: str
    nodes: list[NodeSize]


class NoAnswer(ConfigError):
    """SLURM's controller is busy or down."""


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """A new job inherits the environment, and would take this one's sizes for its own."""
    names = filter(_OF_AN_ALLOCATION.fullmatch, list(os.environ) * ("SLURM_JOB_ID" in os.environ))
    hidden = {name: os.environ.pop(name) for name in names if name not in _OF_THE_CLUSTER}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _submitit() -> ModuleType:
    """A plain import would configure logging, which closes every handler of the user's."""
    unset = "SUBMITIT_LOG_LEVEL" not in os.environ
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
    try:
        return importlib.import_module("submitit")
    finally:
        if unset:  # A job would inherit it, and not log that it was requeued.
            del os.environ["SUBMITIT_LOG_LEVEL"]


def batch_script(folder: Path, parameters: dict[str, object], count: int) -> str:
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
    folder: Path, parameters: dict[str, object], work: Sequence[Callable[[], None]]
) -> list[str]:
    """The job id of each piece of work. Several make an array."""
    submitit = _submitit()
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(**parameters)
    try:
        with _outside_any_job():
            return [job.job_id for job in executor.submit_array(work)]
    except submitit.core.utils.FailedJobError as error:
        raise _rejected(str(error)) from None


def partition_of(settings: SlurmConfig) -> Partition | None:
    """The partition that a job would go to, or None if SLURM does not list its nodes."""
    options = settings.sbatch_options()
    if "clusters" in options:
        return None
    name = os.environ.get("SBATCH_PARTITION") or options.get("partition") or settings.partition
    chosen = f"--partition={name}" if name else "--all"
    listed = _call("sinfo", "--noheader", "--Node", chosen, "--format=%N %P %c %m %G").stdout
    nodes, own = {}, name
    for node, partition, cpus, mebibytes, gres in _NODE_LINE.findall(listed):
        if name or partition.endswith("*"):  # The star marks the default.
            own = name or partition.removesuffix("*")
            memory = int(mebibytes) << 20 if mebibytes != _UNSET_MEMORY else 0
            nodes[node] = NodeSize(int(cpus), memory, gpus_in(re.sub(r"\(.*?\)", "", gres)))
    return Partition(str(own), list(nodes.values())) if nodes else None


def check(scripts: list[str]) -> None:
    """Have SLURM judge jobs without queueing them."""
    if not shutil.which("sbatch"):
        raise ConfigError(
            "launcher=slurm needs sbatch, which is not on the PATH. Submit from a login node, or "
            "see the script with slurm.dry_run=true."
        )
    for script in scripts:
        with _outside_any_job():
            result = _call("sbatch", "--test-only", stdin=script, timeout=None)
        if result.returncode:
            raise _rejected(result.stderr)


def state(job: str) -> str | None:
    """A job's state, such as `PENDING (Priority)`, or None once the job has left the queue."""
    if not shutil.which("squeue"):
        return None
    listed = _insist("squeue", "--noheader", "--array", f"--jobs={job}", "--format=%T %R")
    if not (words := listed.strip().partition("\n")[0].split(maxsplit=1)):
        return None
    return f"{words[0]} ({words[-1].strip('()')})"


def has_left(job: str) -> bool:
    """Whether the job has left the queue. If SLURM does not answer, the job counts as there."""
    with contextlib.suppress(NoAnswer):
        return bool(shutil.which("squeue")) and not state(job)
    return False


def cancel(job: str) -> None:
    if (result := _call("scancel", job)).returncode:
        raise ConfigError(f"Job {job} cannot be cancelled: {result.stderr.strip()}")


def own_job() -> str:
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # One task has the whole array's id.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ["SLURM_JOB_ID"]


def own_node() -> tuple[int, int]:
    """The number of this node in its job, and how many nodes the job has."""
    return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])


def allocated_bytes() -> int:
    """The memory that this process's job has on this node, or 0 if the job has no limit."""
    node, each, cpus = (
        int(x) if (x := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (node or each * cpus) << 20


def is_running() -> bool:
    """Whether the job that this runs in still has its nodes, as far as is known."""
    with contextlib.suppress(NoAnswer):
        return (state(own_job()) or "").startswith("RUNNING")
    return True


def requeue_if_ending(warned: bool) -> bool:
    """Requeue this job if a preemption or its time limit sent the signal, and say if so.

    `warned` says that it was the signal before a time limit, which no cancellation sends.
    """
    try:
        shown = _insist("scontrol", "show", "job", own_job())
    except NoAnswer:
        shown = "JobState=" + ("RUNNING" if warned else state(own_job()) or "")
        warned = True  # It may be a preemption, and waiting in the queue loses nothing.
    restarts = max(map(int, re.findall(r"\bRestarts=(\d+)", shown)), default=0)
    if "JobState=PENDING" in shown or restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return True  # SLURM has requeued it.
    ending = re.search(r"\b(PreemptTime=\d|JobState=PREEMPTED|Reason=TimeLimit)", shown)
    if wanted := bool(ending or (warned and "JobState=RUNNING" in shown)):
        _insist("scontrol", "requeue", own_job())
    return wanted


def _insist(*command: str) -> str:
    """Try a command until it answers. Its output is empty for a job that SLURM has forgotten."""
    for attempt in range(_TRIES):
        time.sleep(attempt)
        if not (result := _call(*command)).returncode or "Invalid job id" in result.stderr:
            return result.stdout
    raise NoAnswer(f"`{shlex.join(command)}` failed {_TRIES} times: {result.stderr.strip()}")


def _call(
    *command: str, stdin: str = "", timeout: float | None = _SECONDS_PER_TRY
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _rejected(output: str) -> ConfigError:
    reason = "; ".join(output.strip().splitlines())
    choices = _call("sinfo", "--noheader", "--format=%R").stdout.split()
    return ConfigError(
        f"SLURM rejected the job: {reason}. Check the slurm settings."
        + (f" The partitions are: {', '.join(choices)}." if choices else "")
    )
