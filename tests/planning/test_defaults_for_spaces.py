"""The defaults that go by an env's spaces, and what they give way to."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import asyncrl
from asyncrl.planning.planner import make_plan
from tests.config.test_config import compose

IMAGE, VECTOR = Box(0, 255, (36, 36, 1), np.uint8), Box(-1, 1, (2,))


class Pictures(gymnasium.Env):
    observation_space, action_space = IMAGE, Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


class Mixed(Pictures):
    observation_space = Dict(image=IMAGE, speed=VECTOR)


class Forces(Pictures):
    observation_space = action_space = VECTOR


class Declared(asyncrl.PPO):
    @dataclass
    class Config(asyncrl.PPO.Config):
        epochs: int = 10

    defaults: ClassVar = {"model": {"hidden": [64, 64]}}


PICTURES, MIXED, FORCES = (f"env={__name__}.{x.__name__}" for x in (Pictures, Mixed, Forces))


@pytest.mark.parametrize(
    ("line", "hidden", "lr", "epochs"),
    [
        (PICTURES, [], 5e-4, 4),
        (f"{PICTURES} model.hidden=[64,64] algo.epochs=10", [64, 64], 5e-4, 10),
        (f"{PICTURES} algo={__name__}.Declared", [64, 64], 5e-4, 10),
        (f"{PICTURES} model.recurrent=true", [64, 64], 1e-3, 10),
        (f"{PICTURES} algo=pqn", [128, 128], 1e-3, 4),
        (f"{PICTURES} algo=appo algo.lr=0.002", [], 2e-3, 2),
        (MIXED, [64, 64], 1e-3, 10),
        (FORCES, [64, 64], 1e-3, 10),
    ],
)
def test_images_alone_get_their_defaults_where_nothing_was_chosen(line, hidden, lr, epochs):
    values = make_plan(compose(line)).values
    assert values["model"]["hidden"] == hidden
    assert (values["algo"]["lr"], values["algo"]["epochs"]) == (lr, epochs)


@pytest.mark.parametrize(
    ("line", "log_std"),
    [
        (FORCES, 0),
        (f"{FORCES} model.log_std=-0.5", -0.5),
        (f"{FORCES} algo=impala", -0.5),
        (f"{FORCES} algo=sac algo.sde=true", -0.5),
        (f"{FORCES} init_from=earlier", -0.5),
        ("env=pendulum", -0.5),
        (PICTURES, -0.5),
    ],
)
def test_only_ppo_starts_box_actions_with_a_deviation_of_one(line, log_std):
    assert make_plan(compose(line)).values["model"]["log_std"] == log_std


def test_a_run_names_these_defaults_and_keeps_them_for_a_run_from_its_weights(tmp_path):
    (note,) = make_plan(compose(PICTURES)).notes
    assert note.endswith(": model.hidden=[] algo.lr=0.0005 algo.epochs=4.")
    short = {"algo": {"rollout": 4, "batch_size": 8}, "actors": {"loops": 2}, "stop": {"steps": 8}}
    short |= {"env": Pictures, "launcher": "inline"}
    first = asyncrl.train(run={"dir": tmp_path / "first"}, **short)
    second = asyncrl.train(run={"dir": tmp_path / "second"}, init_from=first.dir, **short)
    assert first.config["model"]["hidden"] == second.config["model"]["hidden"] == []
    assert not asyncrl.load(second).model.encoder.layers
