import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl import PartFailed, VectorLoop
from tests.probes import MODES, Counter, Faulty, Lives, trained, transitions, vector


class Uneven(Counter):
    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.length = int(self.np_random.integers(1, 6))
        return result


@pytest.mark.parametrize("kind", ["Sync", "Async"])
@pytest.mark.parametrize("mode", MODES)
def test_only_real_transitions_are_stored_in_every_autoreset_mode(record, mode, kind):
    run, batches = record(env=vector(Counter, mode, kind))
    steps = transitions(batches)
    assert set(steps) == {(0, 1, False, False), (1, 2, False, False), (2, 3, False, True)}
    assert len(steps) == run.summary["env_steps"]
    assert run.summary["return_mean"] == run.summary["length_mean"] == 3
    assert asyncrl.evaluate(run, 7)["returns"] == [3] * 7


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    algo=st.fixed_dictionaries(
        {
            "rollout": st.integers(1, 7),
            "batch_size": st.integers(1, 40),
            "max_lag": st.integers(0, 2),
        }
    ),
    actors=st.fixed_dictionaries(
        {"processes": st.integers(1, 2), "loops": st.integers(1, 7), "groups": st.integers(1, 3)}
    ),
    mode=st.sampled_from(MODES),
    inference=st.sampled_from(["local", "server"]),
)
def test_any_mix_of_sizes_keeps_each_envs_steps_whole_and_within_the_lag_bound(
    record, algo, actors, mode, inference
):
    _, batches = record(env=vector(Uneven, mode), algo=algo, actors=actors, inference=inference)
    expected = {}
    for version, b in enumerate(batches):
        assert version - b.version.min() <= algo["max_lag"]
        for column, t in np.argwhere(b.valid.T):
            env, obs = b.env[t, column], b.obs[t, column, 0]
            assert (obs, b.next_obs[t, column, 0]) == (expected.get(env, 0), obs + 1)
            expected[env] = 0 if b.truncated[t, column] else obs + 1


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize(("loops", "batch_size"), [(1, None), (1, 1), (4, None), (4, 2), (3, 1)])
def test_envpools_reset_step_is_not_experience(record, loops, batch_size, threads):
    kwargs = {"batch_size": batch_size} if batch_size else {}
    # Three episodes of 200 steps for each env, and the resets that follow them.
    run, batches = record(
        env={"id": "Pendulum-v1", "backend": "envpool", "kwargs": kwargs, "threads": threads},
        algo={"rollout": 603, "batch_size": 603 * loops, "max_lag": 0},
        actors={"loops": loops},
        stop={"steps": 1},
    )
    assert (run.summary["env_steps"], run.summary["episodes"]) == (600 * loops, 3 * loops)
    assert trained(batches, "truncated").sum() == 3 * loops
    # Each step obeys the physics: the angle changes by the new speed times 0.05 s, below its cap.
    before, after = (trained(batches, field) for field in ("obs", "next_obs"))
    turn = np.angle((after[:, 0] + 1j * after[:, 1]) / (before[:, 0] + 1j * before[:, 1]))
    assert (np.abs(turn - after[:, 2] * 0.05)[np.abs(after[:, 2]) < 8] < 1e-3).all()
    assert len({obs.tobytes() for obs in batches[0].obs[0]}) == loops
    assert asyncrl.evaluate(run, 3)["lengths"] == [200] * 3


def test_envpools_are_seeded_by_the_run_and_differ_between_actors(record):
    def first_observations(seed):
        env = {"id": "CartPole-v1", "backend": "envpool"}
        _, batches = record(env=env, seed=seed, actors={"processes": 2}, algo={"batch_size": 64})
        return {obs.tobytes() for obs in batches[0].obs[0]}

    assert first_observations(0) == first_observations(0)
    assert len(first_observations(0) | first_observations(1)) == 16


def test_an_overridden_vector_loop_shapes_rewards_and_adds_extras(record):
    class Shaped(VectorLoop):
        async def run(self):
            step = await self.reset()
            while True:
                before, action = step.obs, await self.agent.act(step)
                step = await self.step(action)
                self.log("shown", before)
                shaped = step._replace(reward=step.reward + 10 * action)
                await self.agent.observe(action, shaped, {"before": before})
                step = await self.restart(step)

    run, batches = record(env=vector(Counter), loop=Shaped)
    assert (trained(batches, "reward") == 1 + 10 * trained(batches, "action")).all()
    assert all((batch.extras["before"] == batch.obs).all() for batch in batches)
    assert run.summary["return_mean"] == asyncrl.evaluate(run)["return_mean"] == 3


def test_one_group_acts_while_another_is_between_send_and_receive(train):
    events = []

    class Noting(VectorLoop):
        async def run(self):
            step = await self.reset()
            while True:
                action = await self.agent.act(step)
                events.append(("acted", self.index))
                step = await self.step(action)
                events.append(("stepped", self.index))
                await self.agent.observe(action, step)
                step = await self.restart(step)

    train(env={"id": "CartPole-v1", "backend": "envpool"}, loop=Noting, actors={"groups": 2})
    assert events[:3] == [("acted", 0), ("acted", 2), ("stepped", 0)]


def test_forgetting_to_restart_is_an_error(train):
    class Forgetful(VectorLoop):
        async def restart(self, step):
            return step

    with pytest.raises(PartFailed, match=r"called self\.step where self\.restart is due"):
        train(env=vector(Counter), loop=Forgetful)


def test_restarting_before_observing_is_an_error(train):
    class Early(VectorLoop):
        async def run(self):
            action = await self.agent.act(await self.reset())
            await self.agent.observe(action, await self.restart(await self.step(action)))

    with pytest.raises(PartFailed, match=r"Call agent\.observe before self\.restart"):
        train(env=vector(Counter, "SameStep"), loop=Early)


@pytest.mark.parametrize(("fault", "field"), [("nan obs", r"obs\[0\]"), ("nan reward", "reward")])
def test_a_nan_names_the_env_and_the_field(train, fault, field):
    with pytest.raises(PartFailed, match=rf"\(env \d\) at step 5: {field} is nan"):
        train(env=vector(Faulty, fault=fault, at=5))


@pytest.mark.parametrize("mode", [None, *MODES])
def test_the_score_is_the_games_while_the_learner_sees_lives_and_clipped_rewards(record, mode):
    env = vector(Lives, mode) if mode else {"factory": Lives}
    run, batches = record(env=env | {"clip_reward": True, "life_terminal": True})
    assert set(transitions(batches)) == {(t, t + 1, t % 2 == 1, False) for t in range(6)}
    assert set(trained(batches, "reward")) == {0, 1}
    assert (run.summary["return_mean"], run.summary["length_mean"]) == (21, 6)
    assert asyncrl.evaluate(run, 3)["returns"] == [21] * 3
