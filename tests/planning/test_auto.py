"""What `auto` chooses on machines that this one may not be."""

import os
import sys
from pathlib import Path

import pytest

import asyncrl
from asyncrl import cpu
from asyncrl.compute import devices, precision
from asyncrl.planning.planner import make_plan
from tests.config.test_config import compose


@pytest.fixture
def plan_on(monkeypatch):
    def plan(line, cores=16, gpus=0):
        monkeypatch.setattr(cpu, "cores", lambda: cores)
        monkeypatch.setattr(devices, "count_of", lambda kind: gpus)
        monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
        return make_plan(compose(line))

    return plan


def test_pong_on_a_gpu_compiles_both_steps_and_serves_a_request_in_one_pass(plan_on):
    plan = plan_on("env=pong actors.loops=128", gpus=1)
    assert (plan.device, plan.inference, plan.compiling) == ("cuda", "server", (0, True))
    assert plan.blocks("default", 0).size == plan.env_count == 128
    assert (plan.config.actors.processes, plan.width) == (2, 64)


def test_a_small_model_trains_on_the_gpu_and_acts_in_its_actor(plan_on):
    plan = plan_on("algo=sac env=halfcheetah device=cuda", gpus=1)
    assert (plan.inference, plan.precision, plan.compiling) == ("local", "tf32", (0, True))


def test_a_shorter_run_repays_compiling_on_a_gpu_than_on_a_cpu(plan_on):
    line = "algo=sac env=pendulum stop.steps=10_000"
    assert plan_on(f"{line} device=cuda", gpus=1).compiling.from_update == 0
    assert plan_on(line).compiling.from_update is None


@pytest.mark.parametrize(
    ("line", "chosen"),
    [("env=pong", "bf16"), ("algo=sac env=halfcheetah", "bf16"), ("env=halfcheetah", "float32")],
)
def test_only_a_large_model_trains_in_bf16(plan_on, line, chosen):
    assert plan_on(line).precision == chosen


@pytest.mark.parametrize(
    ("line", "cores", "threads", "spins"),
    [
        ("algo=sac env=halfcheetah", 2, 1, False),
        ("algo=sac env=halfcheetah", 3, 2, True),
        ("algo=sac env=halfcheetah learners.threads=2", 2, 2, False),
        ("algo=sac env=halfcheetah inference=server", 8, 2, False),
        ("env=pong", 2, 1, False),
        ("env=pong actors.processes=8 actors.loops=2", 12, 8, False),
        ("env=pong", 12, 8, True),
        ("env=pong precision=float32", 2, 2, False),
    ],
)
def test_threads_spin_only_on_cores_of_their_own(plan_on, line, cores, threads, spins):
    plan = plan_on(line, cores)
    assert (plan.threads, plan.spins) == (threads, spins)


@pytest.mark.parametrize(
    ("line", "cores", "branches"),
    [
        ("algo=sac env=halfcheetah", 2, True),
        ("algo=sac env=halfcheetah launcher=inline", 2, True),
        ("algo=sac env=halfcheetah", 1, False),
        ("algo=sac env=halfcheetah", 3, False),
        ("algo=sac env=halfcheetah learners.threads=1", 2, False),
        ("algo=sac env=halfcheetah model.hidden=[64,64]", 2, False),
        ("algo=sac env=halfcheetah algo.updates_per_step=0.25", 2, False),
        ("algo=sac env=halfcheetah algo.updates_per_step=null", 2, False),
        ("env=halfcheetah model.hidden=[1024,1024]", 2, False),
    ],
)
def test_a_learner_borrows_only_a_core_that_its_actors_leave_idle(plan_on, line, cores, branches):
    assert plan_on(line, cores).branches == branches


@pytest.mark.parametrize(
    ("line", "minibatches"),
    [
        ("algo=sac env=halfcheetah", 32),
        ("algo=sac env=halfcheetah replay.prefetch=8", 8),
        ("algo=sac env=halfcheetah algo.updates_per_step=0.25", 8),
        ("algo=sac env=halfcheetah replay.prioritized=true", 8),
        ("algo=sac env=halfcheetah model.recurrent=true", 8),
        ("algo=sac env=halfcheetah algo.batch_size=4096", 8),
        ("algo=dqn env=pong", 8),
    ],
)
def test_only_small_uniform_minibatches_are_sampled_many_at_once(plan_on, line, minibatches):
    assert plan_on(line).values["replay"]["prefetch"] == minibatches


class NotesItsWaiting(asyncrl.PPO):
    def finish(self, model, batch):
        # The environment that the process began with, which is the one that torch read.
        self.log("sleeps", b"OMP_WAIT_POLICY=passive" in Path("/proc/self/environ").read_bytes())


@pytest.mark.parametrize(("cores", "sleeps"), [(2, 1), (3, 0)])
def test_a_learners_process_waits_as_the_plan_says(train, monkeypatch, cores, sleeps):
    monkeypatch.setattr(cpu, "cores", lambda: cores)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    run = train(NotesItsWaiting, env="CartPole-v1", launcher="local", learners={"threads": 2})
    assert run.metrics[-1]["learner/sleeps"] == sleeps


class NotesTheCompiler(asyncrl.PPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        raise RuntimeError(f"has the compiler: {'torch._inductor.compile_fx' in sys.modules}")


@pytest.mark.slow
@pytest.mark.parametrize(("compile", "gpus"), [(True, 0), (False, 0), (True, 1)])
def test_parts_that_will_compile_share_the_compiler_unless_there_is_a_gpu(
    train, monkeypatch, compile, gpus
):
    monkeypatch.setattr(devices, "count_of", lambda kind: gpus)
    with pytest.raises(asyncrl.PartFailed, match=f"has the compiler: {compile and not gpus}"):
        train(NotesTheCompiler, env="CartPole-v1", launcher="local", device="cpu", compile=compile)


@pytest.mark.parametrize(
    ("line", "cores", "layout"),
    [
        ("env=halfcheetah", 2, (1, 16)),
        ("env=halfcheetah", 6, (4, 4)),
        ("env=halfcheetah", 64, (16, 1)),
        ("env=halfcheetah actors.processes=2", 64, (2, 16)),
        ("env=halfcheetah launcher=inline", 64, (1, 16)),
        ("env.id=HalfCheetah-v5", 64, (1, 16)),
    ],
)
def test_a_preset_of_a_slow_env_spreads_its_envs_over_the_spare_cores(plan_on, line, cores, layout):
    plan = plan_on(line, cores)
    assert (plan.config.actors.processes, plan.envs_per_actor) == layout
    assert plan.values["actors"]["loops"] == 16  # So the run can go on with other cores.


class NotesItsProcess(asyncrl.Loop):
    def __init__(self, folder):
        Path(folder, str(os.getpid())).touch()


def test_spreading_changes_no_weight(train, monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "cores", lambda: 3)
    digests = set()
    for spread, processes in (False, 1), (True, 2):
        (folder := tmp_path / str(spread)).mkdir()
        loop = {"_target_": NotesItsProcess, "folder": folder}
        run = train(env="CartPole-v1", launcher="local", loop=loop, actors={"spread": spread})
        digests.add(run.summary["weights_digest"])
        assert len(list(folder.iterdir())) == processes
    assert len(digests) == 1


def test_groups_that_cannot_be_equal_are_named(plan_on):
    line = "env.id=CartPole-v1 env.backend=vector actors.loops=16"
    assert not plan_on(f"{line} actors.groups=4").notes
    (note,) = plan_on(f"{line} actors.groups=3").notes
    assert note.startswith("actors.groups=3 becomes 2")
