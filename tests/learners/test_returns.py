import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import Batch, gae
from asyncrl.learners.running_return import RunningReturn


def random_steps(seed, time, width=3):
    random = np.random.default_rng(seed)
    numbers = {k: random.normal(size=(time, width)) for k in ("reward", "value", "next_value")}
    flags = {k: random.random((time, width)) < 0.15 for k in ("terminated", "truncated")}
    return Batch(numbers | flags).map(torch.from_numpy)


@given(st.integers(0, 99), st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_sum_of_its_definition(seed, time, gamma, lam):
    steps = random_steps(seed, time)
    delta = steps.reward + gamma * steps.next_value * ~steps.terminated - steps.value
    expected = torch.zeros_like(delta)
    for column in range(3):
        for start in range(time):
            for t in range(start, time):
                expected[start, column] += (gamma * lam) ** (t - start) * delta[t, column]
                if steps.terminated[t, column] or steps.truncated[t, column]:
                    break
    assert gae(**steps, gamma=gamma, lam=lam).numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_running_returns_carry_across_fragments_and_restart_with_episodes():
    steps = random_steps(0, time=24, width=1)
    expected, running = [], 0.0
    for reward, terminated, truncated in zip(
        steps.reward, steps.terminated, steps.truncated, strict=True
    ):
        expected.append(running := reward.item() + 0.9 * running)
        running *= not (terminated or truncated)
    steps.env = torch.zeros(24, 1, dtype=torch.long)
    returns = RunningReturn(0.9)
    # Two batches, each with three fragments of the same env side by side.
    halves = [steps.map(lambda x, i=i: x[i : i + 12].reshape(3, 4).T) for i in (0, 12)]
    assert torch.cat([returns(x).T.flatten() for x in halves]).tolist() == pytest.approx(expected)
