"""A setting that was changed and that nothing reads is named as the run starts."""

import pytest

from asyncrl.planning.planner import make_plan
from asyncrl.training.session import Session
from tests.config.test_config import compose

CARTPOLE, PENDULUM = "env.id=CartPole-v1", "env.id=Pendulum-v1"


def idle(line):
    notes = Session.new(compose(line)).plan.notes
    return [note.split()[0] for note in notes if "has no effect" in note]


@pytest.mark.parametrize(
    ("line", "change"),
    [
        (f"{CARTPOLE} stop.score=100", "algo.lr_schedule=linear"),
        (CARTPOLE, "model.log_std=0"),
        (f"{CARTPOLE} algo=pqn", "model.shared=true"),
        ("env=tests.probes.Counter", "env.backend=vector"),
        (f"{PENDULUM} algo=crossq", "algo.tau=0.5"),
        (f"{PENDULUM} algo=tqc", "algo.loss=huber"),
        (f"{PENDULUM} algo=sac", "algo.memory_size=8"),
        (f"{PENDULUM} algo=td3", "algo.noise_steps=5"),
        (f"{PENDULUM} algo=ddpg", "algo.target_noise_clip=1"),
        (f"{PENDULUM} algo=sac algo.learn_temperature=false", "algo.target_entropy=0"),
        (
            "env=tests.games.Turns policies.x.frozen=false policies.o.frozen=false",
            "policies.o.init_policy=x",
        ),
    ],
)
def test_a_setting_that_nothing_reads_is_named(line, change):
    assert idle(line) == []
    assert idle(f"{line} {change}") == [change.partition("=")[0]]


def test_settings_that_are_read_are_not_named():
    line = f"{PENDULUM} model.log_std=0 model.shared=true algo.lr_schedule=linear"
    assert make_plan(compose(line)).notes == []


def test_a_first_value_that_saved_weights_replace_is_named(train):
    run = train(env={"id": "Pendulum-v1"})
    assert idle(f"{PENDULUM} init_from={run.dir}") == []
    assert idle(f"{PENDULUM} init_from={run.dir} model.log_std=-2") == ["model.log_std"]
