import asyncio
import itertools

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import ConfigError, Loop, PartFailed
from tests.games import Comings
from tests.loops.test_loop import COUNTER
from tests.probes import AsyncCounter, Counter, Faulty, transitions, vector
from tests.training.test_recovery import Mishap


def in_a_row(factory, **kwargs):
    return {"factory": factory, "kwargs": kwargs, "in_a_row": True}


@pytest.mark.parametrize(
    ("settings", "longest"),
    [
        ({}, 8),
        ({"env": {"id": "FrozenLake-v1"}}, 8),
        ({"env": {"factory": Counter}}, 1),
        ({"env": in_a_row(Counter)}, 8),
        ({"env": {"id": "CartPole-v1", "in_a_row": False}}, 1),
        ({"env": {"id": "CartPole-v1", "wrappers": ["gymnasium.Wrapper"]}}, 1),
        ({"actors": {"loops": 4}}, 1),
        ({"inference": "server"}, 1),
    ],
)
def test_envs_step_in_a_row_if_asked_or_known_to_gain_by_it(train, settings, longest):
    events = []

    class Logged(Loop):
        def __init__(self):
            real = self.env.step
            self.env.step = lambda action: events.append("env") or real(action)

        async def step(self, action):
            step = await super().step(action)
            events.append("loop")
            return step

    train(loop=Logged, **{"env": {"id": "CartPole-v1"}, "actors": {"loops": 8}} | settings)
    assert max(len([*run]) for event, run in itertools.groupby(events) if event == "env") == longest


@pytest.mark.parametrize("inference", ["local", "server"])
def test_envs_that_share_one_array_still_give_their_own_observations(record, inference):
    shared = np.zeros(1, np.float32)

    class Sharing(Counter):
        def __init__(self, index):
            super().__init__()
            self.offset = 10 * index

        def obs(self):
            shared[0] = self.offset + self.t
            return shared

    _, batches = record(env=in_a_row(Sharing), inference=inference)
    for batch in batches:
        assert (batch.obs[..., 0] // 10 == batch.env).all()
        assert (batch.next_obs == batch.obs + 1).all()
    assert {(a % 10, b % 10, *rest) for a, b, *rest in transitions(batches)} == COUNTER


@pytest.mark.parametrize("env", [{}, {"reward_scale": 0.5, "max_steps": 9, "frame_stack": 2}])
def test_a_row_does_not_change_what_is_learned(train, env):
    def weights(row):
        run = train(env={"id": "CartPole-v1", "in_a_row": row} | env, algo={"max_lag": 0})
        return asyncrl.load(run).model.state_dict(), run.summary["return_mean"]

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "the simulator broke"),
        ("sys.exit", "sys.exit"),
        ("nan obs", "must be finite"),
        ("hang", "has not answered"),
    ],
)
def test_a_fault_names_the_env_of_the_row_that_had_it(train, fault, message):
    def third_is_faulty(index):
        return Faulty(fault if index == 2 else None, at=5)

    with pytest.raises(PartFailed, match=message) as raised:
        train(env=in_a_row(third_is_faulty), launcher="local", faults={"timeout": 2})
    assert "(env 2) at step 5" in str(raised.value)


@pytest.mark.parametrize("fault", ["raise", "run out"])
def test_an_env_that_raises_is_rebuilt_and_the_rest_of_its_row_play_on(record, tmp_path, fault):
    env = in_a_row(Mishap, folder=tmp_path, fault=fault)
    run, batches = record(env=env, faults={"restarts": 1})
    assert (run.summary["return_mean"], run.summary["restarts"]) == (7, 1)
    assert sum(batch.truncated.sum() for batch in batches) == 1


@pytest.mark.parametrize("row", [False, True])
def test_a_timeout_never_interrupts_a_step_but_ends_the_next_wait(train, row):
    class Impatient(Loop):
        async def run_episode(self):
            await self.reset()
            async with asyncio.timeout(0):
                first = await self.step(0)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    second = await self.step(0)
                    await asyncio.sleep(60)
            assert (first.obs, second.obs) == (1, 2)
            action = await self.agent.act(second)
            await self.agent.observe(action, await self.step(action))

    run = train(env={"factory": Counter, "in_a_row": row}, loop=Impatient)
    assert run.summary["return_mean"] == 3


@pytest.mark.parametrize(
    "env",
    [
        {"factory": AsyncCounter},
        {"factory": Comings},
        {"factory": Counter, "threads": True},
        vector(Counter),
    ],
)
def test_envs_that_cannot_step_in_a_row_are_refused(train, env):
    with pytest.raises(ConfigError, match=r"env\.in_a_row .* Remove it"):
        train(env=env | {"in_a_row": True})
