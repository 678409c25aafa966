"""A thousand faults in runs on several hosts, which need root, and ten thousand Loops in one."""

import asyncio
import contextlib
import json
import os
import random
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import asyncrl
from asyncrl.runs.checkpoints import Checkpoints
from tests.probes import Counter
from tests.soak import parts
from tests.soak.cluster import make_cluster
from tests.soak.storms import Fault, Storms

BATCH, WEIGHTS_BYTES = 32, 2 * 512 * 32 * 4
COMMON = f"""env={parts.__name__}.Cue loop={parts.__name__}.Tallying model.hidden=[32]
    services.tab={parts.__name__}.Tab +slurm.pin.services.tab=1 compile=false learners.threads=1
    callbacks.ending={parts.__name__}.Ending actors.loops={parts.LOOPS_PER_ACTOR} algo.rollout=4
    algo.gamma=0 algo.lr=0.003 stop.steps=1e9 eval.every=640 eval.episodes=2 checkpoint.seconds=2
    faults.restarts=100 run.log_seconds=0"""
PPO = f"""algo={parts.__name__}.CountingPPO algo.batch_size={BATCH} algo.minibatch_size={BATCH}
    algo.epochs=1"""
DQN = f"""algo={parts.__name__}.CheckingDQN algo.train_every={BATCH} algo.learning_starts={BATCH}
    algo.n_step=1 algo.updates_per_step=0.0625 replay.capacity=2048"""
TWO_NODES = "slurm.nodes=2 actors.processes=4"
SERVED = "inference=server model_servers=2"


class Soak(NamedTuple):
    words: str
    hosts: int
    has_guest: bool = False


SOAKS = {
    "split ranks": Soak(f"{PPO} {TWO_NODES} {SERVED} learners.count=2", 3, has_guest=True),
    "split ranks, repeatable": Soak(
        f"{PPO} slurm.nodes=3 actors.processes=3 learners.count=3 repeatable=true", 3
    ),
    "shards and ranks": Soak(
        f"{DQN} {TWO_NODES} replay.shards=2 replay.prioritized=true learners.count=2", 2
    ),
    "shards, repeatable": Soak(f"{DQN} {TWO_NODES} {SERVED} replay.shards=2 repeatable=true", 2),
    "a replay server": Soak(
        f"{DQN} {TWO_NODES} replay.server=true +slurm.pin.replay=1", 3, has_guest=True
    ),
}


def soak(shell, name, *, faults, severe, timeout, most_in_a_storm):
    """Inject the faults, let the run finish, and check all that it did and left."""
    words = f"{COMMON} {SOAKS[name].words} faults.timeout={timeout}".split()
    with make_cluster(shell, SOAKS[name].hosts, words) as cluster:
        storms, run = Storms(cluster, seed=name, timeout=timeout), cluster.run
        storms.inject(faults, severe, most_in_a_storm)
        print(storms.report())
        (shell.folder / "enough").touch()
        assert [cluster.tasks[x].wait(180) for x in range(cluster.nodes)] == [0] * cluster.nodes
        shell.wait_until(lambda: not cluster.processes())
    summary = run.summary
    print({x: summary[x] for x in ("env_steps", "updates", "restarts")})
    assert (summary["status"], storms.counts.total()) == ("finished", faults)
    counted = sorted({row["env_steps"] for row in run.metrics})
    assert counted == list(range(BATCH, summary["env_steps"] + 1, BATCH))
    if PPO in SOAKS[name].words:
        check_each_step_was_trained_once(shell.folder, summary)
        assert max(row.get("policy_lag_max", 0) for row in run.metrics) <= 1
    assert not list((shell.folder / "shm").iterdir()) and not (run.dir / ".live").exists()
    # Each part may hold two versions of the weights, however many faults there have been.
    assert 0 < max(map(len, storms.shared)) <= 2 * len(cluster.layout.node_of)
    assert max(size for sizes in storms.shared for size in sizes) < 2 * WEIGHTS_BYTES
    return run


def check_each_step_was_trained_once(folder, summary):
    """An update that a restart took back is made again, with other steps."""
    lines = [x for path in folder.glob("trained-*") for x in path.read_text().splitlines()]
    every, last, steps_of = [], {}, defaultdict(int)
    for _, attempt, update, steps in sorted(map(json.loads, lines)):
        every += steps
        last[update] = attempt
        steps_of[attempt, update] += len(steps)
    assert len(every) == len(set(every))
    trained = [steps_of[last[update], update] for update in range(summary["updates"])]
    assert trained == [BATCH] * (summary["env_steps"] // BATCH)


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["split ranks", "shards, repeatable"])
def test_a_run_on_several_hosts_outlasts_a_few_faults_and_leaves_nothing(shell, name):
    severe = [Fault("cut", "link")]
    soak(shell, name, faults=10, severe=severe, timeout=3, most_in_a_storm=6)


@pytest.mark.cluster
def test_the_other_nodes_stay_in_a_run_whose_first_node_stalls_past_the_time_out(shell):
    with make_cluster(shell, 2, f"{COMMON} {PPO} {TWO_NODES} faults.timeout=2".split()) as cluster:
        storms = Storms(cluster, seed=0, timeout=2)
        storms.wait_until_whole()
        cluster.tasks[0].suspend()
        time.sleep(storms.limit + 2)
        cluster.tasks[0].resume()
        storms.wait_until_whole()


@pytest.mark.cluster
def test_when_every_task_is_killed_even_a_suspended_learner_saves_and_nothing_is_left(shell):
    words = f"{COMMON} {PPO} {TWO_NODES} ++slurm.pin.services.tab=0 checkpoint.seconds=1000"
    with make_cluster(shell, 2, words.split()) as cluster:
        Storms(cluster, seed=0, timeout=2).wait_until_whole()
        cluster.parts()["learner"].suspend()
        for task in cluster.tasks.values():
            task.kill()
        shell.wait_until(lambda: not cluster.processes(), 200)
    assert max(Checkpoints(cluster.run.dir).by_step()) > 0
    assert not list((shell.folder / "shm").iterdir())


@pytest.mark.long
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("name", SOAKS)
def test_a_run_on_several_hosts_outlasts_200_faults_learns_and_leaves_nothing(shell, name):
    severe = [Fault("cut", "link"), Fault("stall", "node")] * 2
    severe += [Fault("lose", "node"), Fault("lose", "everything"), Fault("kill", "task")]
    severe += [Fault("lose", "guest")] if SOAKS[name].has_guest else []
    run = soak(shell, name, faults=200, severe=severe, timeout=2, most_in_a_storm=20)
    scores = [row["eval/return_mean"] for row in run.metrics if "eval/return_mean" in row]
    assert sum(scores[-3:]) / 3 > 0.8 * parts.EPISODE_STEPS


class Waiting(Counter):
    """Says how many steps it took when it is closed."""

    def __init__(self, index):
        super().__init__(length=4)
        self.index = index

    async def step(self, action):
        await asyncio.sleep(random.uniform(1, 3))
        return super().step(action)

    def close(self):
        with Path(f"produced-{os.getpid()}").open("a") as file:
            print(self.index, self.total, file=file)


class Counting(asyncrl.PPO):
    def prepare(self, model, batch):
        with Path("trained").open("a") as file:
            print(json.dumps(batch.env[0].tolist()), file=file)
        return super().prepare(model, batch)


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_ten_thousand_loops_all_contribute_and_memory_grows_no_faster_than_the_work(
    shell, tmp_path
):
    def run_with(processes, loops=313, rollout=4, lag=3):
        envs, folder = processes * loops, f"run-{processes}"
        words = f"""algo={__name__}.Counting env={__name__}.Waiting run.dir={folder}
            actors.processes={processes} actors.loops={loops} algo.rollout={rollout} algo.epochs=1
            algo.batch_size={envs * rollout // 2} algo.minibatch_size=2048 algo.max_lag={lag}
            stop.steps={envs * rollout * 6}"""
        head, memory, cpu = shell.start("asyncrl", "train", *words.split()), 0, {}
        while head.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [head, *head.children(recursive=True)]
                memory = max(memory, sum(each.memory_full_info().pss for each in family))
                cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            time.sleep(2)
        assert head.returncode == 0, head.stderr.read()
        run = asyncrl.Run(tmp_path / folder)
        lines = (tmp_path / "trained").read_text().splitlines()
        trained = [env for line in lines for env in json.loads(line)]
        rows = [
            x.split() for path in tmp_path.glob("produced-*") for x in path.read_text().splitlines()
        ]
        produced = sum(int(count) for _, count in rows)
        for path in [*tmp_path.glob("produced-*"), tmp_path / "trained"]:
            path.unlink()
        steps = run.summary["env_steps"]
        assert set(trained) == set(range(envs)) and len(trained) * rollout == steps
        assert 0 <= produced - steps <= (lag + 1) * envs * rollout // 2
        assert max(row["policy_lag_max"] for row in run.metrics) <= lag
        assert not run.summary["restarts"]
        cost = sum(cpu.values()) / produced * 1e6
        print(
            f"{envs:,} Loops: {steps:,} trained of {produced:,}, {memory / 1e6:,.0f} MB,", end=" "
        )
        print(f"{cost:.0f} µs of CPU a step, {run.summary['steps_per_second']:,.0f} steps/s")
        return memory / envs

    assert run_with(8) >= run_with(32)
