"""What a Loop can rely on between its step and its env's."""

import numpy as np
import pytest

import asyncrl
from tests.loops.test_loop import COUNTER
from tests.probes import Counter, transitions


def test_no_other_loop_runs_between_a_step_and_the_answer_of_a_plain_env(train):
    stepping = []

    class Exclusive(asyncrl.Loop):
        async def step(self, action):
            stepping.append(self.index)
            step = await super().step(action)
            assert stepping.pop() == self.index and not stepping
            return step

    run = train(env="CartPole-v1", loop=Exclusive, actors={"loops": 8})
    assert run.summary["env_steps"] == 128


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

    _, batches = record(env=Sharing, inference=inference)
    for batch in batches:
        assert (batch.obs[..., 0] // 10 == batch.env).all()
        assert (batch.next_obs == batch.obs + 1).all()
    assert {(a % 10, b % 10, *rest) for a, b, *rest in transitions(batches)} == COUNTER
