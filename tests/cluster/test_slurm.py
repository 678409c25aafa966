"""On the real cluster of scripts/local_slurm: `make test-cluster`."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import psutil
import pytest

import asyncrl
from asyncrl.runs import checkpoints
from tests import language

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

ENV = """
import os, pathlib, time, asyncrl, gymnasium, numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def step(self, action):
        if pathlib.Path("hold").exists():
            time.sleep(0.002)
        return super().step(action)

class Counting(asyncrl.Loop):
    def state_dict(self):
        return self.index

    def load_state_dict(self, state):
        pass

class Picky(CartPoleEnv):
    def __init__(self, fuss=0):
        super().__init__()
        self.fuss = fuss

    def reset(self, **kwargs):
        if self.fuss and pathlib.Path("broken").exists():
            raise OSError("the simulator is down")
        return super().reset(**kwargs)

class Match(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.eye(4, dtype=np.float32)[self.np_random.integers(4)]
        return self.shown, {}

    def step(self, action):
        return self.shown, float(self.shown[action]), True, False, {}

class Tab(asyncrl.Remote):
    def __init__(self):
        self.calls = [0]  # One count for each start.

    @asyncrl.remote
    def add(self):
        self.calls[-1] += 1

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = [*state, 0]

class Calling(asyncrl.Loop):
    async def run_episode(self):
        await self.services["tab"].add()
        await super().run_episode()
"""


@pytest.fixture
def cluster(shell, tmp_path):
    assert "slurm-" in os.environ.get("SLURM_CONF", ""), "Run these with make test-cluster."
    shell.env["PYTHONPATH"] = ""
    (tmp_path / "own.py").write_text(ENV)
    yield shell
    subprocess.run(["scancel", "--me"], check=True)
    shell.wait_until(lambda: not queue())


def queue():
    return subprocess.check_output(
        ["squeue", "--noheader", "--array", "--format=%T"], text=True
    ).split()


def wait_for_steps(shell, run, steps):
    def there():
        assert run.summary["status"] != "failed", shell("asyncrl", "logs", run.dir).stdout
        return run.summary["env_steps"] > steps

    shell.wait_until(there, 200)


def test_a_preempted_job_on_two_nodes_is_requeued_and_finishes_as_one_run(cluster, tmp_path):
    (tmp_path / "hold").touch()
    words = "env=own.Pole env.max_steps=500 stop.steps=60_000 run.dir=run run.log_seconds=0"
    words += " actors.processes=2 learners.count=2 launcher=slurm slurm.nodes=2 slurm.cpus=8"
    cluster("asyncrl", "train", *words.split())
    (tmp_path / "own.py").write_text("raise ImportError('edited after submission')")
    run = asyncrl.Run(tmp_path / "run")
    wait_for_steps(cluster, run, 2000)
    assert "RUNNING (node[1-2])" in cluster("asyncrl", "status", "run").stdout
    assert "still live" in cluster("asyncrl", "resume", "run", code=2).stderr
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    cluster.wait_until(lambda: run.summary["status"] == "interrupted", 100)
    saved = run.summary["env_steps"]
    (tmp_path / "hold").unlink()
    logs = cluster("asyncrl", "logs", "run", "--follow").stdout
    assert f"Going on from step {saved:,}" in logs and "run: finished" in logs
    assert [row["env_steps"] for row in run.metrics] == list(range(1024, 60_000 + 1024, 1024))
    assert set(np.diff([0, *(row["updates"] for row in run.metrics)])) == {40}
    assert run.summary["restarts"] == 0 and run.summary["return_mean"] > 150


def test_a_sweep_survives_a_failed_trial_and_then_runs_only_that(cluster, tmp_path):
    (tmp_path / "broken").touch()
    words = "train --multirun env=own.Picky env.max_steps=50 +env.kwargs.fuss=0,1 seed=0,1"
    words += " stop.steps=2000 run.dir=sweep launcher=slurm slurm.max_parallel=2"
    assert cluster("asyncrl", *words.split()).stdout.count("Submitted") == 4
    cluster.wait_until(lambda: (states := queue()).count("RUNNING") > 2 or not states, 300)
    assert not queue()
    assert "2 finished, 2 failed." in cluster("asyncrl", "status", "sweep").stdout
    assert "the simulator is down" in (tmp_path / "sweep/3/logs/error.log").read_text()
    done = (tmp_path / "sweep/0/summary.json").stat().st_mtime_ns
    (tmp_path / "broken").unlink()
    assert (
        "other stop settings" in cluster("asyncrl", *words.split(), "stop.steps=9", code=2).stderr
    )
    assert cluster("asyncrl", "resume", "sweep").stdout.count("Submitted") == 2
    assert cluster("asyncrl", "status", "sweep", "--follow").stdout.endswith("\n4 finished.\n")
    assert (tmp_path / "sweep/0/summary.json").stat().st_mtime_ns == done


def test_actors_on_another_partition_serve_a_job_through_its_warning_until_cancelled(
    cluster, tmp_path
):
    words = (
        "algo=dqn env=own.Pole model.hidden=[16] replay.server=true inference=server run.dir=run"
    )
    cluster(
        "asyncrl",
        "train",
        *words.split(),
        "launcher=slurm",
        "slurm.actor_partition=cpu",
        "compile=false",
    )
    run = asyncrl.Run(tmp_path / "run")
    wait_for_steps(cluster, run, 1500)
    job, _ = json.loads((run.dir / "jobs.json").read_text())["ids"]
    cluster("scancel", "--signal=USR2", job)  # What SLURM sends before the time limit.
    cluster.wait_until(lambda: run.summary["status"] == "interrupted")
    wait_for_steps(cluster, run, run.summary["env_steps"])
    cluster("asyncrl", "cancel", "run")
    cluster.wait_until(lambda: not queue())
    assert run.summary["status"] == "interrupted" and not run.summary["restarts"]
    assert (run.dir / f"checkpoints/step-{run.summary['env_steps']:09d}.pt").exists()


def test_a_language_model_trains_on_two_nodes(cluster, tiny, tmp_path):
    shutil.copy(language.__file__, tmp_path)
    words = f"train algo=grpo model.pretrained={tiny} env=language.Lookup algo.max_reply_tokens=1"
    words += " algo.max_lag=0 stop.steps=320 run.dir=run launcher=slurm slurm.nodes=2"
    cluster("asyncrl", *words.split())
    assert "run: finished" in cluster("asyncrl", "logs", "run", "--follow").stdout
    run = asyncrl.Run(tmp_path / "run")
    assert (run.summary["updates"], run.summary["restarts"]) == (5, 0)
    assert max(row["learner/log_prob_gap"] for row in run.metrics) < 1e-4


def test_every_node_leaves_by_itself_when_a_job_is_cancelled(cluster, tmp_path):
    words = "train env=own.Pole run.dir=run actors.processes=2 launcher=slurm slurm.nodes=2"
    cluster("asyncrl", *words.split(), "compile=false")
    wait_for_steps(cluster, asyncrl.Run(tmp_path / "run"), 1000)
    cluster("asyncrl", "cancel", "run")
    cluster.wait_until(lambda: not queue())
    logs = cluster("asyncrl", "logs", "run").stdout
    assert "Killed" not in logs and logs.count("==> ") == 2 and "run: interrupted" in logs


def test_the_actors_job_ends_once_the_learners_has_been_removed(cluster, tmp_path):
    words = "train env=own.Pole run.dir=run launcher=slurm slurm.actor_partition=cpu"
    cluster("asyncrl", *words.split(), "slurm.setup=['sleep 5']")
    cluster("scancel", json.loads((tmp_path / "run/jobs.json").read_text())["ids"][0])
    assert queue()
    cluster.wait_until(lambda: not queue(), 120)


def test_a_rejected_partition_leaves_nothing(cluster, tmp_path):
    words = "train env=cartpole launcher=slurm slurm.partition=gpu run.dir=run"
    error = cluster("asyncrl", *words.split(), code=2).stderr
    assert "invalid partition" in error.lower() and "main, cpu, spot, urgent" in error
    assert not (tmp_path / "run").exists()


def test_a_folder_that_the_nodes_cannot_see_is_explained(cluster):
    script = """mkdir private && mount -t tmpfs none private &&
        asyncrl train env=cartpole launcher=slurm run.dir=private/run &&
        asyncrl logs private/run --follow"""
    assert "cannot see this folder" in cluster("unshare", "--mount", "sh", "-c", script).stdout


def submit(shell, words):
    shell(
        "asyncrl",
        "train",
        "env=own.Pole",
        "run.dir=run",
        "launcher=slurm",
        "compile=false",
        *words.split(),
    )
    run = asyncrl.Run(shell.folder / "run")
    return run, json.loads((run.dir / "jobs.json").read_text())["ids"]


def wait_for_another_start(shell, run):
    starts = len(run.record.starts)
    shell.wait_until(lambda: len(run.record.starts) > starts, 200)
    wait_for_steps(shell, run, run.summary["env_steps"] + 1)


def failing(shell, program, condition="true"):
    """A busy controller: the real program, but for the calls that meet a condition."""
    (folder := shell.folder / ".busy").mkdir(exist_ok=True)
    refusal = f"echo >>{folder}/refused; echo Socket timed out on send/recv operation >&2; exit 1"
    script = f'#!/bin/sh\nif {condition}; then {refusal}; fi\nexec {shutil.which(program)} "$@"\n'
    (folder / program).write_text(script)
    (folder / program).chmod(0o755)
    shell.env["PATH"] = f"{folder}:{shell.env['PATH']}"
    return folder / "refused"


def test_the_actors_job_outlasts_a_busy_controller(cluster):
    refused = failing(cluster, "squeue")
    run, _ = submit(
        cluster,
        "slurm.actor_partition=cpu slurm.options.begin=now+3600 +slurm.actor_options.begin=now",
    )
    cluster.wait_until(lambda: refused.exists() and len(refused.read_text()) > 4, 120)
    assert sorted(queue()) == ["PENDING", "RUNNING"] and run.summary["status"] == "running"


def test_another_warning_signal_requeues_a_job_though_scontrol_cannot_show_it(cluster):
    failing(cluster, "scontrol", '[ "$1" = show ]')
    cluster.env["SUBMITIT_PREEMPT_SIGNAL"] = "USR1"
    run, (job,) = submit(cluster, "actors.processes=2 slurm.nodes=2")
    wait_for_steps(cluster, run, 1000)
    cluster("scancel", "--signal=USR1", job)
    wait_for_another_start(cluster, run)
    assert (
        not run.summary["restarts"]
        and "has been requeued" in cluster("asyncrl", "logs", "run").stdout
    )


def test_a_job_that_preemption_cancels_is_queued_again(cluster):
    run, _ = submit(cluster, "slurm.partition=spot slurm.cpus=8")
    wait_for_steps(cluster, run, 1000)
    cluster(
        "sbatch",
        "--partition=urgent",
        "--nodes=2",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=true",
    )
    wait_for_another_start(cluster, run)
    assert "Going on from step" in cluster("asyncrl", "logs", "run").stdout


def test_a_job_outlives_the_death_of_each_of_its_nodes(cluster):
    run, (job,) = submit(cluster, "learners.count=2 slurm.nodes=2 checkpoint.seconds=1")
    wait_for_steps(cluster, run, 1000)
    for node in "10":
        for process in psutil.process_iter(["cmdline", "environ"]):
            ours = (process.info["environ"] or {}).get("SLURM_JOB_ID") == job
            task = ours and process.info["environ"].get("SLURM_PROCID") == node
            if task and "submitit.core._submit" in process.info["cmdline"][:4]:
                process.kill()
        wait_for_another_start(cluster, run)
    assert "Restarts=0" in cluster("scontrol", "show", "job", job).stdout
    assert run.summary["restarts"] >= 2
    cluster("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    cluster("scontrol", "update", "nodename=node2", "state=resume")
    wait_for_another_start(cluster, run)


def test_a_job_that_is_submitted_within_another_takes_nothing_from_it(cluster, tmp_path):
    words = "asyncrl train env=own.Pole stop.steps=1000 run.dir=run launcher=slurm slurm.cpus=2"
    cluster(
        "srun",
        "--nodes=1",
        "--mem-per-cpu=50",
        "--nodelist=node2",
        *words.split(),
        "slurm.setup=['env >env']",
    )
    cluster.wait_until(lambda: not queue(), 200)
    assert asyncrl.Run(tmp_path / "run").summary["status"] == "finished"
    assert not re.search(r"SLURM_(STEP_ID|MEM_PER_CPU|CPU_BIND)", (tmp_path / "env").read_text())


def test_the_learners_job_alone_has_the_gpu_and_plans_on_its_node(cluster):
    words = "+slurm.options.gres=gpu:1 +slurm.options.constraint=big slurm.memory_gb=4"
    run, jobs = submit(
        cluster, f"{words} slurm.actor_partition=cpu loop=own.Counting stop.steps=3000"
    )
    assert run.config["actors"]["groups"] is None
    learner, actors = (cluster("scontrol", "show", "job", x).stdout for x in jobs)
    assert all(x in learner and x not in actors for x in ("gpu:1", "Features=big", "Node=4G"))
    cluster.wait_until(lambda: not queue(), 200)
    assert run.summary["status"] == "finished" and run.config["actors"]["groups"] == 2
    assert "The job has GPUs, but torch" in cluster("asyncrl", "logs", "run").stdout
    assert len(checkpoints.read(checkpoints.Checkpoints(run.dir).find())["loops"]) == 16


def test_replay_is_checked_against_the_memory_that_the_job_gets(cluster):
    words = "algo=dqn replay.capacity=5e6 slurm.cpus=2"
    command = ["asyncrl", "train", "env=own.Pole", "launcher=slurm", "slurm.memory_gb=0.25"]
    assert "there are 268 MB" in cluster(*command, *words.split(), code=2).stderr
    run, _ = submit(cluster, f"{words} +slurm.options.mem-per-cpu=100")
    cluster.wait_until(lambda: not queue(), 200)
    assert "there are 210 MB" in (run.dir / "logs/error.log").read_text()


ON_EACH_NODE = "learners.count=2 inference=server model_servers=2 actors.processes=2"
SHARDED = "algo=dqn replay.shards=2 replay.prioritized=true algo.learning_starts=256"
SHARDED += " algo.updates_per_step=0.125 algo.batch_size=32 model.hidden=[16]"


def parts_by_node(shell):
    """The names of the live run's parts, by the node that SLURM has started each on."""
    nodes = {}
    for part in json.loads(shell("asyncrl", "top", "run", "--json").stdout)["parts"]:
        node = psutil.Process(part["pid"]).environ()["SLURM_PROCID"]
        nodes.setdefault(int(node), set()).add(part["name"])
    return nodes


def test_a_run_with_every_kind_of_part_on_each_node_learns_and_outlives_a_preemption(cluster):
    words = f"{ON_EACH_NODE} {SHARDED} env=own.Match algo.lr=0.01 slurm.nodes=2 slurm.cpus=8"
    words += " loop=own.Calling services.tab=own.Tab +slurm.pin.services.tab=1 run.log_seconds=0"
    run, _ = submit(cluster, words)
    wait_for_steps(cluster, run, 1000)
    nodes = parts_by_node(cluster)
    assert nodes[0] == {"learner", "model-server", "replay", "actor-0"}
    assert nodes[1] > {"learner-1", "model-server-1", "replay-1", "actor-1", "services.tab"}
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    cluster.wait_until(lambda: run.summary["status"] == "interrupted", 100)
    saved = run.summary["env_steps"]
    wait_for_steps(cluster, run, saved + 500)
    cluster("asyncrl", "cancel", "run")
    cluster.wait_until(lambda: not queue())
    logs, summary = cluster("asyncrl", "logs", "run").stdout, run.summary
    assert f"Going on from step {saved:,}" in logs and "starts from its 2 shards' files" in logs
    # With an empty replay, the second start would have had no updates for 256 steps.
    assert summary["updates"] == (summary["env_steps"] - 256) // 8 and not summary["restarts"]
    last = checkpoints.read(checkpoints.Checkpoints(run.dir).find())
    before, after = last["services"]["tab"]
    assert before >= saved and after >= 500
    scoring = "import asyncrl; print(asyncrl.evaluate('run', 40)['return_mean'])"
    assert cluster("python", "-c", scoring).stdout.split()[-1] == "1.0"


@pytest.mark.parametrize(
    "algo", [SHARDED, "algo.batch_size=256 algo.rollout=16"], ids=["dqn", "ppo"]
)
def test_one_seed_gives_the_same_weights_on_two_nodes_as_on_one_machine(cluster, tmp_path, algo):
    words = f"{ON_EACH_NODE} {algo} actors.loops=4 stop.steps=1024 repeatable=true seed=3"
    run, _ = submit(cluster, f"{words} slurm.nodes=2")
    assert "run: finished" in cluster("asyncrl", "logs", "run", "--follow").stdout
    cluster("asyncrl", "train", "env=own.Pole", "run.dir=here", "compile=false", *words.split())
    here = asyncrl.Run(tmp_path / "here").summary
    assert here["updates"] and here["updates"] == run.summary["updates"]
    assert here["weights_digest"] == run.summary["weights_digest"]


def test_a_plan_is_checked_against_the_nodes_that_slurm_lists(cluster, tmp_path):
    def refusal(words):
        command = f"asyncrl train env=own.Pole run.dir=run launcher=slurm {words}"
        return cluster(*command.split(), code=2).stderr

    error = refusal("algo=dqn replay.capacity=2e8")
    assert "there are 16.8 GB" in error and "No node of the partition main has more" in error
    assert "the partition cpu can give 0" in refusal("slurm.partition=cpu slurm.gpus=1")
    assert not (tmp_path / "run").exists() and not queue()
