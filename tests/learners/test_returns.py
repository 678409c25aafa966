import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import Batch, gae, vtrace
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


@given(st.integers(0, 99), st.integers(1, 20), st.floats(0, 1))
def test_vtrace_with_a_ratio_of_one_is_gae(seed, time, lam):
    steps = random_steps(seed, time)
    returns, advantage = vtrace(**steps, ratio=torch.ones(time, 3), gamma=0.9, lam=lam)
    expected = gae(**steps, gamma=0.9, lam=lam)
    torch.testing.assert_close((returns - steps.value, advantage), (expected, expected))


@given(st.integers(0, 99), st.integers(1, 12))
def test_vtrace_is_the_sum_of_its_definition(seed, time):
    steps = random_steps(seed, time, width=1)
    ratio = random_steps(seed + 1, time, width=1).reward.exp()
    done = steps.terminated | steps.truncated
    delta = steps.reward + 0.9 * steps.next_value * ~steps.terminated - steps.value
    expected = steps.value.clone()
    for start in range(time):
        for t in range(start, time):
            trace = ratio[start:t].clamp_max(0.8).prod()
            expected[start] += 0.9 ** (t - start) * trace * ratio[t].clamp_max(1.5) * delta[t]
            if done[t]:
                break
    returns, advantage = vtrace(**steps, ratio=ratio, gamma=0.9, max_rho=1.5, max_c=0.8)
    torch.testing.assert_close(returns, expected)
    later = torch.cat([(expected - steps.value)[1:], torch.zeros(1, 1)])
    torch.testing.assert_close(advantage, delta + 0.9 * ~done * later)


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
    found = [x for half in halves for x in returns(half).reshape(4, 3).T.flat]
    assert found == pytest.approx(expected)
