"""Sizes that cannot fit are refused with the need and the limit."""

import resource

import pytest

from asyncrl import cpu
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError
from asyncrl.models.model import ModelSpec
from asyncrl.planning.planner import make_plan
from asyncrl.replay import memory


def plan(words):
    (changes,) = overrides.parse(["env=CartPole-v1", "device=cpu", *words.split()])
    return make_plan(Composer().compose(changes))


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(memory, "total", lambda: 8 * 10**9)
    monkeypatch.setattr(cpu, "cores", lambda: 4)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 4096))


@pytest.mark.parametrize(
    ("words", "need"),
    [
        ("model.hidden=[65536,65536]", r"model.hidden=\[65536,65536\] needs at least 68.7 GB"),
        ("model.hidden=[65536,65536] launcher=slurm", "needs at least 17.2 GB"),
        ("model.hidden=[8192,8192] learners.count=16", "learners.count=16 needs at least 17.2 GB"),
        (
            "algo=redq env=Pendulum-v1 model.hidden=[1024,1024] algo.critics=999",
            "algo.critics=999 needs at least 16.8 GB",
        ),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(monkeypatch, words, need):
    monkeypatch.delattr(ModelSpec, "build")
    with pytest.raises(ConfigError, match=f"{need}, but there are 8.0 GB"):
        plan(words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("actors.processes=4096", "actors.processes=4096 needs at least .* GB, but there are 8.0"),
        ("actors.processes=200", "at least 414 open files, but the limit is 256.*ulimit -n"),
        ("learners.count=1024", "learners.count puts 1,024 .* at least 64 cores, but it has 4"),
        ("learners.threads=100000", "learners.threads puts 100,000 .* but it has 4"),
        ("actors.loops=100000 actors.processes=32", "actors.loops=100000 .* needs at least"),
        ("algo=dqn algo.batch_size=9e6 model.hidden=[512]", "algo.batch_size=9000000 .* needs"),
        ("algo.batch_size=9e6 algo.minibatch_size=9e6 model.hidden=[512]", "minibatch_size=9"),
    ],
)
def test_processes_envs_and_batches_that_cannot_fit_are_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        plan(words)


@pytest.mark.parametrize(
    "words", ["actors.processes=64", "actors.processes=200 launcher=inline", "actors.loops=4096"]
)
def test_large_sizes_that_fit_are_planned(words):
    assert plan(words).env_count >= 1024
