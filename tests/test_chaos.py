"""Fifty faults in one run, and ten thousand Loops in another: `make test-long`. They need root."""

import asyncio
import contextlib
import json
import os
import random
import signal
import statistics
import time
from collections import defaultdict
from pathlib import Path

import gymnasium
import psutil
import pytest

import asyncrl
from asyncrl.runs.faults import count_faults
from tests.machines import two_machines
from tests.probes import Counter

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]

TIMEOUT = 3
PARTS = "actor-0", "actor-1", "model-server", "services.tab", "evaluator", "learner", "learner-1"


class Pole(gymnasium.Wrapper):
    """CartPole, which raises when asked to, and dawdles until the faults are over."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        with contextlib.suppress(FileNotFoundError):
            Path("raise").unlink()
            raise OSError("the simulator broke")
        if Path("dawdle").exists():
            time.sleep(0.004)
        return super().step(action)


class Tab(asyncrl.Remote):
    episodes = 0

    @asyncrl.remote
    def add(self):
        self.episodes += 1

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Tallying(asyncrl.Loop):
    async def run_episode(self):
        await super().run_episode()
        await self.services["tab"].add()


def process_of(head, part):
    """Each part names its process."""
    for child in head.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name() == part and child.status() != psutil.STATUS_ZOMBIE:
                return child
    return None


def test_a_run_with_fifty_faults_solves_cartpole_and_leaves_nothing(shell, tmp_path):
    kinds = [(part, x) for part in PARTS for x in (signal.SIGKILL, signal.SIGSTOP)] * 3
    faults = kinds + [("env", "raises")] * 6 + [("link", "is cut")] * 2
    random.Random(0).shuffle(faults)
    words = f"""env=cartpole env.factory={__name__}.Pole loop={__name__}.Tallying
        services.tab={__name__}.Tab actors.processes=2 actors.loops=4 inference=server
        learners.count=2 stop.steps=250_000 eval.every=20_000 eval.episodes=2 checkpoint.seconds=1
        faults.timeout={TIMEOUT} faults.restarts=5 network.listen=true network.interface=link
        run.dir=run run.log_seconds=0"""
    (tmp_path / "dawdle").touch()
    seconds, seen = defaultdict(list), set()
    with two_machines() as (here, there, cut):
        head = shell.start(*here, "sh", "-c", f"exec asyncrl train {' '.join(words.split())} >log")
        shell.wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists())
        run = asyncrl.Run(tmp_path / "run")
        guest = shell.start(*there, "sh", "-c", "exec asyncrl join run >guest-log")

        def train_on(rows=3):
            """Until batches have been trained that were begun after this call."""
            latest = [run.summary["env_steps"]]

            def moved():
                assert head.poll() is None, head.stderr.read()
                steps = run.summary["env_steps"]
                latest[:] = [steps] if steps < latest[-1] else sorted({*latest, steps})
                return len(latest) > rows

            shell.wait_until(moved, 120)

        def noticed_so_far():
            """A joined machine that vanishes spends no budget."""
            return count_faults(run.dir) + (tmp_path / "log").read_text().count("has gone silent")

        for part, fault in faults:
            train_on(1)
            seen |= {*head.children(recursive=True), *guest.children(recursive=True)}
            before, began = noticed_so_far(), time.monotonic()
            if part == "env":
                (tmp_path / "raise").touch()
            elif part != "link":
                shell.wait_until(lambda part=part: process_of(head, part))
                process_of(head, part).send_signal(fault)
            with cut() if part == "link" else contextlib.nullcontext():
                shell.wait_until(lambda before=before: noticed_so_far() > before)
            noticed = time.monotonic()
            train_on()
            kind = part.rstrip("01").rstrip("-"), getattr(fault, "name", fault)
            seconds[kind].append((noticed - began, time.monotonic() - noticed))
        (tmp_path / "dawdle").unlink()
        assert (head.wait(600), guest.wait(60)) == (0, 0)
    for kind, pairs in sorted(seconds.items()):
        medians = map(statistics.median, zip(*pairs, strict=True))
        print(*kind, "noticed in {:.1f} s, three more batches in {:.1f} s".format(*medians))
    print(run.summary)
    assert noticed_so_far() >= len(faults) == 50
    assert run.summary["restarts"] >= 48
    assert [row["env_steps"] for row in run.metrics] == list(range(512, 250_512, 512))
    assert asyncrl.evaluate(run, 100)["return_mean"] >= 475
    assert not [each for each in seen if each.is_running()]
    assert not list(shell.temp.iterdir()) and not (run.dir / ".live").exists()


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
