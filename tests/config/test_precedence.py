from typing import ClassVar

import pytest

import asyncrl
from asyncrl import ConfigError
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.schema import parse


def composed(*words, folder=None, name=None, algo=None):
    changes = overrides.parse(words)[0] + overrides.changes_of({"algo": algo} if algo else {})
    return parse(Composer(folder, name).compose(changes))[1]


class Careful(asyncrl.PPO):
    class Config(asyncrl.PPO.Config):
        lr: float = 1e-3  # It is also the base's default.

    defaults: ClassVar = {"stop": {"steps": 77}}


class Heir(Careful):
    pass


@pytest.mark.parametrize("algo", [Careful, Heir])
def test_a_subclasss_defaults_win_over_a_preset_and_overrides_over_them(algo):
    config = composed("env=cartpole", algo=algo)
    assert (config.algo.lr, config.stop.steps) == (1e-3, 77)
    assert (config.algo.rollout, config.eval.every) == (32, 50_000)
    assert composed("env=cartpole", "algo.lr=0.5", algo=algo).algo.lr == 0.5


def test_a_preset_wins_over_inherited_defaults_and_over_the_class_that_it_is_for(tmp_path):
    class Wider(asyncrl.DQN):
        defaults = asyncrl.DQN.defaults | {"seed": 3}

    assert composed("env=pong", algo=Wider).model.hidden == []
    (tmp_path / "tuned/careful").mkdir(parents=True)
    (tmp_path / "tuned/careful/cartpole.yaml").write_text("algo: {lr: 0.25}\nstop:\n")
    assert composed("env=cartpole", folder=tmp_path, algo=Careful).algo.lr == 0.25


def test_groups_left_empty_in_a_file_change_nothing(tmp_path):
    (tmp_path / "mine.yaml").write_text("env: cartpole\nrun:\nstop:\nalgo:\nslurm:\n  options:\n")
    assert composed(folder=tmp_path, name="mine") == composed("env=cartpole")


@pytest.mark.parametrize(
    "words",
    ["seed=range(100000000)", "seed=shuffle(range(100000000))", "seed=range(200) a=range(200)"],
)
def test_a_vast_sweep_is_refused(words):
    with pytest.raises(ConfigError, match="trials, and the limit is 10,000"):
        overrides.parse(words.split(), multirun=True)


@pytest.mark.parametrize(
    ("name", "key"), [("ppo", "batch_size"), ("ppo", "rollout"), ("dqn", "batch_size")]
)
@pytest.mark.parametrize("launcher", ["inline", "slurm"])
def test_a_vast_batch_is_refused(name, key, launcher):
    with pytest.raises(ConfigError, match=rf"algo\.{key}=10,000,000,000 "):
        asyncrl.train(name, env="cartpole", algo={key: 1e10}, launcher=launcher)


def test_accents_are_written_as_they_are(train, shell):
    run = train(env="cartpole", run={"name": "été"})
    assert "name: été" in (run.dir / "config.yaml").read_text()
    assert "name: été" in shell("asyncrl", "train", "env=cartpole", "run.name=été", "--cfg").stdout
