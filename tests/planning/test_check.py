import numpy as np
import pytest

from asyncrl.planning.check import check
from tests.probes import AsyncCounter, Counter, Faulty, Masked, vector


def verdict(**env):
    return check({"algo": {"_target_": "asyncrl.PPO"}, "env": env}, steps=200)


class Unseeded(Counter):
    def obs(self):
        return np.random.random(1)


class Negative(Counter):
    def obs(self):
        return -np.ones(1)


class Swapped(Counter):
    def step(self, action):
        return self.obs(), False, 0.5, False, {}


class Seedless(Counter):
    def reset(self):
        return super().reset()


class Bare(Counter):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


@pytest.mark.parametrize(
    "env",
    [
        {"id": "Taxi-v4"},
        {"factory": AsyncCounter},
        vector(Masked),
        {"id": "Pendulum-v1", "backend": "envpool", "max_steps": 9},
    ],
)
def test_a_good_env_has_nothing_to_report(env):
    result = verdict(**env)
    assert (result.breaches, result.warnings) == ([], [])


@pytest.mark.parametrize(
    ("env", "kind", "message"),
    [
        (
            {"factory": Faulty, "kwargs": {"fault": "nan obs"}},
            "breaches",
            "at step 50: obs[0] is nan",
        ),
        ({"factory": Faulty, "kwargs": {"fault": "raise"}}, "breaches", "the simulator broke"),
        ({"factory": Swapped}, "breaches", "with two bools"),
        ({"factory": Seedless}, "breaches", "Write reset(self, *, seed=None"),
        ({"factory": Bare}, "breaches", "set env.backend=gym"),
        ({"factory": Unseeded}, "warnings", "super().reset(seed=seed)"),
        ({"factory": Negative}, "warnings", "outside its declared bounds"),
        ({"factory": Counter, "kwargs": {"length": -1}}, "warnings", "set env.max_steps"),
    ],
)
def test_a_breach_is_reported_with_its_fix(env, kind, message):
    (report,) = getattr(verdict(**env), kind)
    assert message in report


def test_the_command_gives_the_speed_and_the_algorithms_or_fails(shell):
    out = shell("asyncrl", "check", "env=cartpole").stdout
    assert "steps/s" in out
    assert "Algorithms that fit: appo, dqn, impala, ppo, pqn." in out
    words = "env=tests.probes.Faulty", "env.kwargs.fault=shape"
    assert "breach: " in shell("asyncrl", "check", *words, code=1).stderr
