"""What the defaults choose, and several model servers in real processes."""

import os

import numpy as np
import psutil
import pytest
import torch

import asyncrl
from asyncrl import ConfigError, cpu
from asyncrl.envs.backends import EnvRequest
from asyncrl.planning.planner import make_plan
from tests.config.test_config import compose
from tests.games import Comings
from tests.probes import Counter
from tests.training.test_recovery import faults_of, once, strike

POOL = "env.id=CartPole-v1 env.backend=envpool"
VECTOR = "env.id=CartPole-v1 env.backend=vector"


@pytest.mark.parametrize(
    ("line", "groups"),
    [
        (POOL, 1),
        (VECTOR, 1),
        (f"{POOL} algo=dqn", 1),
        (f"{POOL} actors.groups=2", 2),
        (f"{POOL} inference=server", 2),
        (f"{POOL} algo.batch_size=1536", 2),  # One group would round it up to 2048.
        (f"{VECTOR} env.kwargs.vectorization_mode=async", 2),
        ("env=pong device=cpu", 1),
        ("env=pong inference=server", 2),
        ("env.id=HalfCheetah-v4 env.backend=envpool", 2),
    ],
)
def test_envs_are_one_group_only_where_a_second_would_not_pay(line, groups):
    plan = make_plan(compose(line))
    assert plan.envs_per_actor // plan.width == plan.values["actors"]["groups"] == groups


@pytest.mark.parametrize(("line", "threads"), [(POOL, 1), (f"{POOL} env.kwargs.num_threads=2", 2)])
def test_a_quick_envpool_has_one_thread_unless_told_otherwise(line, threads):
    env, _ = make_plan(compose(line)).spec.source.make(EnvRequest(0, 64))
    assert env.config["num_threads"] == threads


@pytest.mark.parametrize(
    ("line", "threads"),
    [
        ("env=cartpole", 1),
        ("algo=td3 env.id=Pendulum-v1", 2),
        ("algo=td3 env.id=Pendulum-v1 algo.batch_size=32", 1),
        ("algo=sac env.id=Pendulum-v1 algo.batch_size=2048", 7),
        ("algo=sac env.id=Pendulum-v1 learners.threads=3", 3),
        ("algo=dqn env=pong replay.capacity=10_000 precision=float32", 8),
    ],
)
def test_only_large_updates_get_threads(monkeypatch, line, threads):
    monkeypatch.setattr(cpu, "cores", lambda: 8)
    assert make_plan(compose(f"{line} device=cpu")).threads == threads


def test_a_run_whose_config_lacks_model_servers_resumes_with_its_own_groups(train):
    env = {"id": "CartPole-v1", "backend": "vector"}
    run = train(env=env, actors={"groups": 2})
    path = run.dir / "config.yaml"
    path.write_text(path.read_text().replace("model_servers: 1\n", ""))
    assert "model_servers" not in run.config
    resumed = asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    assert resumed.summary["env_steps"] >= 256 and resumed.config["actors"]["groups"] == 2


def test_model_servers_without_actors_are_refused():
    with pytest.raises(ConfigError, match=r"model_servers=2 needs an actor for each"):
        make_plan(compose("env=cartpole model_servers=2"))
    plan = make_plan(compose("env=cartpole model_servers=2 inference=local"))
    assert "model_servers has no effect" in plan.notes[0]


class Signed(asyncrl.ActorCritic):
    def act(self, inputs, deterministic):
        signature = torch.full((len(inputs.obs),), os.getpid())
        return super().act(inputs, deterministic) | {"server": signature}


def witness(folder, model=Signed):
    """A PPO that writes down which process acted for which env of which policy."""

    class Witness(asyncrl.PPO):
        Model = model

        def prepare(self, model, batch):
            rows = batch.where_valid(torch.stack([batch.env, batch.extras["server"]], -1))
            with (folder / self.module_id).open("a") as file:
                np.savetxt(file, rows.reshape(-1, 2).numpy(), "%d")
            return super().prepare(model, batch)

    return Witness


def servers_by_env(path):
    found = {}
    for env, server in np.loadtxt(path, int).tolist():
        found.setdefault(env, set()).add(server)
    return found


SEVERAL = {
    "launcher": "local",
    "model_servers": 2,
    "actors": {"processes": 3, "loops": 1},
    "algo": {"max_lag": 0, "batch_size": 24},
}


def test_actors_are_dealt_out_over_model_servers_that_all_follow_the_weights(train, tmp_path):
    run = train(witness(tmp_path), env=Counter, **SEVERAL | {"stop": {"steps": 960}})
    found = servers_by_env(tmp_path / "default")
    assert found[0] == found[2] != found[1] and len(found[0] | found[1]) == 2
    assert all(row["learner/approx_kl"] < 1e-9 for row in run.metrics)


@pytest.mark.slow
def test_each_policy_has_its_own_model_servers(train, tmp_path):
    settings = SEVERAL | {"policies": "separate", "stop": {"steps": 960}}
    (folder := tmp_path / "seen").mkdir()
    train(witness(folder), env=Comings, **settings)
    each = [set().union(*servers_by_env(path).values()) for path in folder.iterdir()]
    assert len(each) > 1 and {len(x) for x in each} == {2}
    assert len(set().union(*each)) == 2 * len(each)


@pytest.mark.slow
def test_one_of_several_model_servers_is_replaced_alone(train, tmp_path):
    class Mortal(Signed):
        def act(self, inputs, deterministic):
            second = psutil.Process().name() == "model-server-1"
            if second and self.returns.count > 200 and once(tmp_path / "died"):
                strike("kill")
            return super().act(inputs, deterministic)

    settings = SEVERAL | {"faults": {"restarts": 1}, "stop": {"steps": 960}}
    run = train(witness(tmp_path, Mortal), env=Counter, **settings)
    assert [fault["part"] for fault in faults_of(run)] == ["model-server-1"]
    assert len(servers_by_env(tmp_path / "default")[0]) == 1
    assert all(row["learner/approx_kl"] < 1e-9 for row in run.metrics)
