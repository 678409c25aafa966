"""Samplers, against plain lists of episodes."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl import Buffer, ConfigError, PartFailed
from asyncrl.envs.tasks import BitFlip, Reach
from tests.probes import Counter, counted, replayed, vector


def interleaved(buffer, lengths, chunk):
    """Each env plays its episodes in pieces. A step's obs is 1000 * episode + its time."""
    queues, number = [], 0
    for env, each in enumerate(lengths):
        episodes = [counted(n, 1000 * (number := number + 1)) for n in each]
        steps = asyncrl.data.concatenate(episodes)
        queues.append(steps | {"env": np.full(steps["reward"].shape, env)})
    for start in range(0, max(map(sum, lengths)), chunk):
        for steps in (x for x in queues if len(x["reward"]) > start):
            buffer.insert(asyncrl.data.take(steps, slice(start, start + chunk)))
            yield


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(13, 60),
    st.booleans(),
)
def test_episodes_are_whole_as_far_as_they_are_held(lengths, chunk, capacity, restored):
    buffer = Buffer(capacity)
    for number, _ in enumerate(interleaved(buffer, lengths, chunk)):
        if number % 3 == 0:
            buffer.episode(buffer.ids[-1])
    if restored:
        state, buffer = buffer.state_dict(), Buffer(capacity)
        buffer.extend(state)
    ids = np.array(buffer.ids)
    episodes = buffer.read(ids).obs[:, 0] // 1000
    before, after = buffer.extent(ids)
    for id, number, *counts in zip(ids, episodes, before, after, strict=True):
        expected = ids[episodes == number].tolist()
        assert buffer.episode(id).tolist() == expected
        place = expected.index(id)
        assert counts == [place, len(expected) - 1 - place]
        moved = [expected[np.clip(place + k, 0, len(expected) - 1)] for k in (-50, -2, 0, 3, 50)]
        assert buffer.shift([id], [[-50], [-2], [0], [3], [50]])[:, 0].tolist() == moved


def test_an_id_that_is_not_held_is_refused():
    buffer = Buffer(4)
    for start in (0, 10):
        buffer.insert(counted(3, start))
    for ids in ([1], [6], [-1], [2.5], []):
        with pytest.raises(ValueError, match="ds"):
            buffer.read(ids)


def sequences(lengths, n_step=1, **arguments):
    sampler = asyncrl.Sequences(**arguments)
    sampler.replay = Buffer(1000, n_step, 0.5, seed=0)
    sampler.algo, sampler.np_random = SimpleNamespace(n_step=n_step), np.random.default_rng(1)
    list(interleaved(sampler.replay, lengths, 2))
    return sampler


def test_a_sequence_stays_in_its_episode_and_its_transitions_stay_in_it():
    batch, pieces = sequences([[6], [6]], n_step=3, length=4, burn_in=3).sample(300), set()
    for row in (asyncrl.Batch(asyncrl.data.take(batch, np.s_[:, i])) for i in range(300)):
        first, count = row.obs[0, 0], int((~row.padding).sum())
        pieces.add((start := int(first % 1000), count))
        for t in range(count):
            span = min(3, count - t)
            assert (row.obs[t, 0], row.next_obs[t, 0]) == (first + t, first + t + span)
            assert (row.last[t], row.reward[t]) == (t + span - 1, 2 - 2 * 0.5**span)
        assert not row.weight[count:].any() and (row.id[count:] == -1).all()
        early = row.burn_in["obs"][~row.burn_in["padding"], 0]
        assert early.tolist() == [first - k for k in range(min(start, 3), 0, -1)]
    assert pieces == {(0, 1), (0, 2), (0, 3), (0, 4), (1, 4), (2, 4), (3, 3), (4, 2), (5, 1)}


def test_every_step_of_a_sequence_sampler_counts_alike():
    batch = sequences([[1, 5, 11]], length=4).sample(40_000)
    totals = np.bincount(batch.id[~batch.padding], batch.weight[~batch.padding])
    assert totals / totals.mean() == pytest.approx(np.ones(17), abs=0.07)


FLIP = {"factory": BitFlip, "kwargs": {"bits": 4}}


@pytest.mark.parametrize("goal", ["future", "final", "episode"])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_relabelled_step_is_what_the_env_would_give_for_its_goal(replay_train, goal, scale):
    algorithm, rows = replayed("dqn")
    replay = {"her": True, "sampler": {"goal": goal}}
    replay_train(algorithm, env=FLIP | {"reward_scale": scale}, replay=replay)
    batch = rows()
    reached = (batch.next_obs["achieved_goal"] == batch.next_obs["desired_goal"]).all(1)
    assert (batch.obs["desired_goal"] == batch.next_obs["desired_goal"]).all()
    assert (batch.reward == scale * (reached - 1)).all() and (batch.terminated == reached).all()
    assert (batch.discount == np.float32(0.9) * ~reached).all()
    assert ((batch.obs["achieved_goal"] != batch.next_obs["achieved_goal"]).sum(1) == 1).all()
    assert reached.mean() > 0.2


@pytest.mark.parametrize(("her", "learns"), [(True, True), (False, False)])
@pytest.mark.slow
def test_only_hindsight_flips_ten_bits(tmp_path, her, learns):
    settings = {"replay": {"her": her}, "stop": {"steps": 10_000}, "run": {"dir": tmp_path}}
    run = asyncrl.train("dqn", env="bit_flip", launcher="inline", quiet=True, **settings)
    score = asyncrl.evaluate(run, 100)["return_mean"]
    assert score > -6 if learns else score < -8.5


@pytest.mark.parametrize("name", ["td3", "sac", "tqc"])
def test_hindsight_serves_the_continuous_algorithms(replay_train, name):
    algorithm, rows = replayed(name)
    limited = lambda: gymnasium.wrappers.TimeLimit(Reach(), 4)  # noqa: E731
    env = vector(limited) if name == "sac" else limited
    replay_train(algorithm, env=env, replay={"her": True, "server": name == "td3"})
    batch = rows()
    gaps = batch.next_obs["achieved_goal"] - batch.next_obs["desired_goal"]
    near = np.linalg.norm(gaps, axis=1) < 0.125
    assert (batch.reward == near - 1).all() and near.mean() > 0.3 and not batch.terminated.any()


def test_hindsight_refuses_rewards_that_it_cannot_reproduce(replay_train):
    class Shaping(asyncrl.Loop):
        async def step(self, action):
            return (await super().step(action))._replace(reward=3.0)

    class Unreduced(BitFlip):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return (achieved_goal == desired_goal) - 1.0

    with pytest.raises(PartFailed, match="stored reward is 3, but compute_reward gives"):
        replay_train("dqn", env=FLIP, loop=Shaping, replay={"her": True})
    with pytest.raises(PartFailed, match="compute_reward must give one number for each goal"):
        replay_train("dqn", env=Unreduced, replay={"her": True})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": Counter, "replay": {"her": True}}, "Dict observation with achieved_goal"),
        ({"replay": {"her": True, "sampler": {"goal": "futur"}}}, "Did you mean future"),
        ({"replay": {"her": True, "sampler": {"share": 2}}}, "from 0 to 1"),
        ({"replay": {"her": True}, "model": {"recurrent": True}}, "has no sequences"),
        ({"replay": {"her": True, "sampler": asyncrl.Sequences}}, "subclass of asyncrl.Hindsight"),
        ({"replay": {"sampler": {"length": 0}}, "model": {"recurrent": True}}, "from 1 to"),
        ({"replay": {"sampler": {"length": 4}}}, "names no class"),
        ({"replay": {"sampler": Counter}}, "subclass of asyncrl.Sampler"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_at_once(replay_train, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        replay_train("dqn", **{"env": FLIP} | settings)
    assert not list(tmp_path.iterdir())


class ToTheEnd(asyncrl.Sampler):
    def __init__(self, factor):
        self.factor = factor

    def sample(self, size):
        batch = super().sample(size)
        batch.reward = np.array([self.factor * len(self.replay.episode(i)) for i in batch.id])
        return batch


def test_a_users_sampler_sees_episodes_and_its_run_repeats_and_resumes(replay_train):
    algorithm, rows = replayed("dqn")
    settings = {"env": Counter, "replay": {"sampler": {"_target_": ToTheEnd, "factor": 10}}}
    run = replay_train(algorithm, **settings)
    assert 30 in set(rows().reward) <= {10, 20, 30}
    apart = replay_train("dqn", launcher="local", actors={"processes": 2, "loops": 2}, **settings)
    assert apart.summary["weights_digest"] == run.summary["weights_digest"]
    assert asyncrl.resume(run, stop={"steps": 160}, quiet=True).summary["env_steps"] == 160


@pytest.mark.parametrize("share", [0.25, 1])
def test_a_dataset_is_mixed_in_with_the_runs_scale(
    replay_train, train, monkeypatch, tmp_path, share
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    asyncrl.record(train(env={"factory": Counter, "kwargs": {"length": 9}}), "long-v0", 2)
    algorithm, rows = replayed("dqn")
    sampler = {"_target_": "asyncrl.WithDataset", "dataset": "long-v0", "share": share}
    env = {"factory": Counter, "reward_scale": 0.5}
    replay_train(algorithm, env=env, algo={"n_step": 1}, replay={"sampler": sampler})
    batch = rows()
    assert (batch.id == -1).mean() == share and (batch.reward == 0.5).all()
    assert batch.obs[batch.id == -1].max() == 8 and (batch.obs[batch.id >= 0] < 3).all()
