"""Faults within the budget, in real processes."""

import contextlib
import ctypes
import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import asyncrl
from asyncrl import ConfigError, PartFailed
from asyncrl.runs import checkpoints
from asyncrl.runs.faults import Faults, count_faults
from tests.games import Comings
from tests.probes import Counter, Faulty, trained, vector


def once(flag):
    """True for the first caller, in whichever process."""
    try:
        Path(flag).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def strike(fault):
    if fault == "raise":
        raise ZeroDivisionError("the simulator broke")
    if fault == "run out":
        raise StopIteration
    if fault == "hang in C":
        ctypes.PyDLL(None).sleep(3600)  # With the GIL held.
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])


class Mishap(Counter):
    """Logs its seeds, and goes wrong once in the whole run, in mid-episode."""

    def __init__(self, folder, fault=None, at=19):
        super().__init__(length=7, ending="terminated")
        self.folder, self.fault, self.at = Path(folder), fault, at

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            with (self.folder / "seeds").open("a") as file:
                print(seed, file=file)
        return super().reset(seed=seed)

    def step(self, action):
        if self.fault and self.total == self.at and once(self.folder / "struck"):
            strike(self.fault)
        return super().step(action)


def kill_replay():
    siblings = psutil.Process().parent().children()
    next(each for each in siblings if each.name() == "replay").kill()


def faults_of(run):
    return [json.loads(x.read_text()) for x in sorted((run.dir / "logs/faults").iterdir())]


@pytest.fixture
def survive(train, replay_train, tmp_path):
    def run(algo="ppo", /, fault=None, **settings):
        usual = {
            "env": {"factory": Mishap, "kwargs": {"folder": tmp_path, "fault": fault}},
            "launcher": "local",
            "faults": {"restarts": 3, "timeout": 2},
            "stop": {"steps": 640, "window": 1000},
        }
        done = (replay_train if "replay" in settings else train)(algo, **usual | settings)
        assert done.summary["status"] == "finished" and done.summary["restarts"] == 1
        steps = [row["env_steps"] for row in done.metrics]
        assert steps == list(range(steps[0], 641, steps[0]))
        assert not psutil.Process().children() and not (done.dir / ".live").exists()
        return done

    return run


@pytest.mark.parametrize(
    ("fault", "part", "message"),
    [
        ("raise", "env", "the simulator broke"),
        ("run out", "env", "StopIteration"),
        ("kill", "actor", "killed by signal 9"),
        ("stop", "actor", "is stopped"),
        ("hang in C", "actor", "is stuck"),
    ],
)
def test_an_env_or_its_actor_is_replaced_with_fresh_seeds(survive, tmp_path, fault, part, message):
    run = survive(fault=fault, actors={"processes": 2, "loops": 2})
    (logged,) = faults_of(run)
    assert logged["part"].startswith(part) and message in logged["message"]
    assert run.summary["return_mean"] == 7
    assert max(row["policy_lag_max"] for row in run.metrics) <= 1
    seeds = (tmp_path / "seeds").read_text().split()
    assert len(set(seeds)) == len(seeds) >= 4


def test_a_broken_episode_is_truncated_and_not_scored(record, tmp_path):
    env = {"factory": Mishap, "kwargs": {"folder": tmp_path, "fault": "raise"}}
    run, batches = record(env=env, faults={"restarts": 1}, actors={"loops": 1})
    ends = [
        trained(batches, "next_obs")[trained(batches, x), 0] for x in ("terminated", "truncated")
    ]
    assert set(ends[0]) == {7} and ends[1].tolist() == [5]
    assert (run.summary["return_mean"], run.summary["restarts"]) == (7, 1)


def test_a_game_and_a_vector_env_that_raise_are_rebuilt(survive, tmp_path):
    class Wobbly(Comings):
        def step(self, actions):
            if self.t == 2 and once(tmp_path / "wobbled"):
                strike("raise")
            return super().step(actions)

    assert survive(env=Wobbly, launcher="inline").summary["return_mean"] == pytest.approx(11 / 3)
    run = survive(env=vector(Mishap, "SameStep", folder=tmp_path, fault="raise"))
    assert run.summary["return_mean"] == 7


def test_a_model_server_comes_back_with_the_current_weights(survive, tmp_path):
    class Mortal(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            if self.returns.count > 200 and once(tmp_path / "died"):
                strike("kill")
            return super().act(inputs, deterministic)

    class Served(asyncrl.PPO):
        Model = Mortal

    run = survive(Served, inference="server", algo={"max_lag": 0})
    assert faults_of(run)[0]["part"] == "model-server"
    assert all(row["learner/approx_kl"] < 1e-9 for row in run.metrics)


class Tab(asyncrl.Remote):
    def __init__(self, flag):
        self.flag, self.count = flag, 0

    @asyncrl.remote
    def add(self):
        self.count += 1
        if self.count == 300 and once(self.flag):
            strike("kill")
        return self.count


class SavedTab(Tab):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Adding(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            step = await self.step(action := await self.agent.act(step))
            self.log("count", await self.services["tab"].add())
            await self.agent.observe(action, step)


@pytest.mark.parametrize(("service", "remedy"), [(SavedTab, "saved state"), (Tab, "Warning")])
def test_a_service_comes_back_with_its_state_or_a_warning(survive, tmp_path, service, remedy):
    services = {"tab": {"_target_": service, "flag": tmp_path / "died"}}
    run = survive(loop=Adding, services=services, checkpoint={"seconds": 0})
    assert remedy in faults_of(run)[0]["remedy"] and run.summary["return_mean"] == 7
    last = [row["loop/count"] for row in run.metrics if "loop/count" in row][-1]
    assert (last > 480) == (service is SavedTab)


@pytest.mark.parametrize(("rank", "fault"), [(0, "kill"), (1, "stop")])
def test_a_dead_learner_restarts_the_run_from_its_last_checkpoint(survive, tmp_path, rank, fault):
    class Mortal(asyncrl.PPO):
        def finish(self, model, batch):
            if self.updates == 9 and self._ranks._link.rank == rank and once(tmp_path / "died"):
                strike(fault)

    run = survive(Mortal, learners={"count": 2}, checkpoint={"seconds": 0})
    assert faults_of(run)[0]["checkpoint"] >= 6 * 32 and run.summary["updates"] == 20


@pytest.mark.slow
def test_a_dead_replay_server_restarts_the_run(survive, tmp_path):
    class Killing(asyncrl.DQN):
        def finish(self, model, batch):
            if self.updates > 200 and once(tmp_path / "died"):
                kill_replay()

    assert faults_of(survive(Killing, replay={"server": True}))[0]["part"] == "replay"


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["between batches", "after the last save"])
def test_a_dead_replay_server_costs_no_row_that_a_checkpoint_covers(survive, tmp_path, moment):
    class Killing(asyncrl.Callback):
        def on_batch(self, metrics):
            if moment == "between batches" and metrics["env_steps"] == 240:
                self.kill(0.5)  # The learner is told to stop meanwhile, and then waits for replay.

        def on_end(self, metrics):
            self.kill(0)

        def kill(self, seconds):
            if once(tmp_path / "died"):
                kill_replay()
                time.sleep(seconds)

    done = survive("dqn", replay={"server": True}, callbacks={"killing": Killing})
    assert faults_of(done)[0]["part"] == "replay"


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_spent_budget_fails_with_the_first_traceback(train, tmp_path, fault):
    first = r"probes\.py.*the simulator broke" if fault == "raise" else "exited with code 3"
    with pytest.raises(PartFailed, match=rf"(?s)faults\.restarts=2 is spent.*first was.*{first}"):
        env = {"factory": Faulty, "kwargs": {"fault": fault, "at": 3}}
        train(env=env, faults={"restarts": 2}, launcher="local", actors={"loops": 1})
    summary = asyncrl.Run(tmp_path / "run-0").summary
    assert (summary["status"], summary["restarts"]) == ("failed", 2)


def test_a_newer_checkpoint_refills_the_budget(train):
    env = {"factory": Faulty, "kwargs": {"fault": "raise", "at": 200}}
    settings = {"actors": {"loops": 1}, "stop": {"steps": 900}, "checkpoint": {"seconds": 0}}
    assert train(env=env, faults={"restarts": 1}, **settings).summary["restarts"] == 4


@pytest.mark.parametrize("fault", ["nan reward", "shape", "loss"])
def test_a_wrong_value_or_a_broken_loss_ends_the_run_whatever_the_budget(train, tmp_path, fault):
    class Broken(asyncrl.PPO):
        def loss(self, model, batch):
            return super().loss(model, batch) if fault != "loss" else 1 / 0

    with pytest.raises(PartFailed):
        env = {"factory": Faulty, "kwargs": {"fault": fault, "at": 3}}
        train(Broken, env=env, faults={"restarts": 9}, launcher="local")
    assert asyncrl.Run(tmp_path / "run-0").summary["restarts"] == 0


@pytest.mark.slow
def test_usr2_then_term_to_every_process_saves_the_run_and_nothing_listens(shell, tmp_path):
    words = (
        "env=cartpole stop.steps=1e9 compile=false learners.count=2 inference=server run.dir=run"
    )
    process = shell.start("asyncrl", "train", *words.split())
    metrics = tmp_path / "run/metrics.jsonl"
    shell.wait_until(lambda: metrics.exists() and metrics.read_text())
    family = [process, *process.children(recursive=True)]
    assert {x.laddr.ip for each in family for x in each.net_connections()} <= {"127.0.0.1"}
    with pytest.raises(ConfigError, match="still being trained"):
        asyncrl.resume(tmp_path / "run")
    assert "network.listen=true" in shell("asyncrl", "join", "run", code=2).stderr
    assert "run: running" in shell("asyncrl", "status", "run").stdout
    for number in (signal.SIGUSR2, signal.SIGTERM):
        for each in family:
            each.send_signal(number)
    assert process.wait() == 130
    run = asyncrl.Run(tmp_path / "run")
    saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find())
    assert saved["progress"]["env_steps"] == run.summary["env_steps"] > 0
    assert (run.summary["status"], run.summary["restarts"]) == ("interrupted", 0)


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(survive, tmp_path):
    class Unlucky(asyncrl.PPO):
        def finish(self, model, batch):
            if self.updates == 9 and once(tmp_path / "died"):
                os.fsync = lambda _: strike("kill")

    run = survive(Unlucky, checkpoint={"seconds": 0})
    assert faults_of(run)[0]["checkpoint"] >= 6 * 32 and run.summary["updates"] == 20


def test_a_fault_after_the_last_checkpoint_is_counted_too(train):
    class Late(Counter):
        def close(self):
            Faults(Path(run_dir), 1).spend("env", "It broke.", "")

    run_dir = train(env=Counter).dir.with_name("late")
    settings = {"actors": {"loops": 1}, "run": {"dir": run_dir}}
    run = train(env=lambda index: Late() if run_dir.exists() else Counter(), **settings)
    assert run.summary["restarts"] == count_faults(run.dir) == 1


def test_each_env_has_a_budget_of_its_own(train):
    env = {"factory": Faulty, "kwargs": {"fault": "raise", "at": 12}}
    run = train(env=env, faults={"restarts": 1}, actors={"loops": 40}, stop={"steps": 640})
    assert run.summary["restarts"] >= 30


class HangingTab(SavedTab):
    @asyncrl.remote
    def add(self):
        if self.count == 100 and once(self.flag):
            time.sleep(3600)
        self.count += 1
        return self.count


def test_a_service_whose_plain_method_hangs_is_replaced(survive, tmp_path):
    services = {"tab": {"_target_": HangingTab, "flag": tmp_path / "hung"}}
    (fault,) = faults_of(survive(loop=Adding, services=services))
    assert fault["part"] == "services.tab" and "time.sleep(3600)" in fault["message"]


class Spoiling(Counter):
    """Once it has broken it stays so, though it still resets."""

    def step(self, action):
        if self.total == 20:
            raise OSError("the simulator is gone")
        return super().step(action)


class Forgiving(asyncrl.Loop):
    def __init__(self, for_ever):
        self.for_ever = for_ever

    async def run_episode(self):
        while True:
            with contextlib.suppress(Exception):
                await super().run_episode()
            if not self.for_ever:
                return


@pytest.mark.parametrize("for_ever", [False, True])
def test_an_env_is_rebuilt_though_its_loop_catches_the_exception(train, for_ever):
    loop = {"_target_": Forgiving, "for_ever": for_ever}
    run = train(env=Spoiling, loop=loop, faults={"restarts": 3})
    assert run.summary["restarts"] >= 4 and run.summary["return_mean"] == 3
    with pytest.raises(PartFailed, match="reward is nan"):
        train(env={"factory": Faulty, "kwargs": {"fault": "nan reward", "at": 5}}, loop=loop)


def test_a_loop_may_try_a_step_again(train):
    class Stumbling(Counter):
        stumbled = False

        def step(self, action):
            self.stumbled = not self.stumbled
            if self.stumbled:
                raise TimeoutError
            return super().step(action)

    class Patient(asyncrl.Loop):
        async def step(self, action):
            with contextlib.suppress(TimeoutError):
                return await super().step(action)
            return await super().step(action)

    assert train(env=Stumbling, loop=Patient).summary["return_mean"] == 3


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_periodic_evaluation_calls_a_copy_of_a_service(train, launcher, tmp_path):
    (tmp_path / "spent").touch()
    services = {"tab": {"_target_": SavedTab, "flag": tmp_path / "spent"}}
    settings = {"eval": {"every": 32, "episodes": 100}, "algo": {"max_lag": 0}}
    run = train(env=Counter, loop=Adding, services=services, launcher=launcher, **settings)
    count = checkpoints.read(checkpoints.Checkpoints(run.dir).find())["services"]["tab"]["count"]
    assert 128 <= count <= 128 + 32
    assert run.metrics[-1]["eval/count"] == pytest.approx(count + 150, abs=33)
