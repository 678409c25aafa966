"""Replay in shards: its probabilities, its weights, its episodes and its files."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import asyncrl
from asyncrl import ConfigError
from asyncrl.data import Batch, concatenate
from asyncrl.replay import Buffer
from asyncrl.replay.draws import Draw
from tests.families.test_split import arrived  # noqa: F401 - A fixture.
from tests.games import Comings
from tests.goal_envs import Walk
from tests.probes import Counter, Masked, Match, Pixels


class Numbered(gymnasium.Env):
    """It observes its own index and its step, and rewards its index."""

    observation_space, action_space = Box(0, np.inf, (2,), np.float32), Discrete(2)

    def __init__(self, index):
        self.index = index

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([self.index, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.index, self.t]), self.index, self.t == 10, False, {}


def seeing(batches):
    """DQN that keeps its minibatches, and gives each step its env's index plus 1 as priority."""

    class Seeing(asyncrl.DQN):
        def loss(self, model, batch):
            batches.append(Batch(batch).map(lambda x: x.numpy().copy()))
            self.prioritize(batch, batch.obs[..., 0] + 1)
            return sum(x.sum() for x in model.parameters()) * 0

    return Seeing


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("sampler", [None, asyncrl.Sampler])
def test_steps_have_the_probabilities_and_the_weights_of_one_buffer(
    replay_train, prioritized, sampler
):
    replay = {"shards": 3, "prioritized": prioritized, "alpha": 1, "beta": 1, "sampler": sampler}
    algo = {"learning_starts": 320, "batch_size": 128, "updates_per_step": 8, "n_step": 3}
    batches = []
    replay_train(seeing(batches), env=Numbered, replay=replay, algo=algo, stop={"steps": 336})
    # The shards have two Loops, one and one. By the last minibatches, every step has been drawn.
    rows = Batch(concatenate(batches[-48:]))
    priority = np.arange(1, 5) if prioritized else np.ones(4)
    shares = np.bincount(rows.obs[:, 0].astype(int)) / len(rows.obs)
    np.testing.assert_allclose(shares, priority / priority.sum(), atol=0.02)
    for batch in batches[-48:]:
        chance = priority[batch.obs[:, 0].astype(int)]
        np.testing.assert_allclose(batch.weight, chance.min() / chance, rtol=1e-6)
    assert len({(x, *obs) for x, obs in zip(rows.id, rows.obs, strict=True)}) == len(set(rows.id))
    steps = rows.next_obs[:, 1] - rows.obs[:, 1]  # Episodes are whole within their shard.
    assert (steps[rows.obs[:, 1] == 7] == 3).all()
    np.testing.assert_allclose(rows.reward, rows.obs[:, 0] * (1 - 0.99**steps) / 0.01, rtol=1e-4)


def test_a_new_step_has_the_greatest_priority_of_any_shard(replay_train):
    batches, replay = [], {"shards": 4, "prioritized": True, "alpha": 1, "beta": 1, "prefetch": 1}
    replay_train(seeing(batches), env=Numbered, replay=replay, stop={"steps": 160})
    seen, weights = set(), []
    for number, batch in enumerate(batches):
        is_new = np.array([x not in seen and x >= 4 * 24 for x in batch.id.tolist()])
        if number > 48 and batch.weight[batch.obs[:, 0] == 0].max(initial=0) == 1:
            weights += batch.weight[is_new & (batch.obs[:, 0] == 0)].tolist()
        seen.update(batch.id.tolist())
    assert weights and np.median(weights) == 0.25


@pytest.mark.parametrize(("ranks", "axis"), [(1, 0), (3, 0), (2, 1), (9, 1)])
def test_every_drawn_row_reaches_one_rank_in_its_own_minibatch(ranks, axis):
    draw = Draw.choose([1, 0, 5, 2], 4, 7, ranks, np.random.default_rng(0))
    pieces = {}
    for shard in 0, 2, 3:
        minibatches, places = np.nonzero(draw.shards == shard)
        names = np.broadcast_to(minibatches * 7 + places, (*[5] * axis, len(places)))
        for rank, piece in draw.split(shard, Batch(reward=names)).items():
            pieces.setdefault(rank, []).append(piece)
    joined = [draw.join(rank, pieces[rank], np.ones((4, 4))).reward for rank in sorted(pieces)]
    expected = np.arange(28).reshape(4, *[1] * axis, 7)
    assert (np.concatenate(joined, -1) == expected).all() and 1 not in draw.shards


CASES = {
    "prioritized": ("dqn", {"env": "CartPole-v1", "replay": {"prioritized": True}}),
    "two ranks": ("sac", {"env": "Pendulum-v1", "learners": {"count": 2}}),
    "sequences": ("dqn", {"env": Counter, "model": {"recurrent": True}, "learners": {"count": 2}}),
    "hindsight": ("dqn", {"env": Walk, "replay": {"her": True}}),
    "agents": ("dqn", {"env": Comings, "policies": "separate"}),
    "images": ("dqn", {"env": Pixels}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * bool(i)) for i, x in enumerate(CASES)]
)
def test_one_seed_gives_the_same_weights_on_any_layout(replay_train, case):
    algo, settings = CASES[case]
    settings = settings | {"replay": {"shards": 3, **settings.get("replay", {})}}
    settings["algo"] = {"updates_per_step": 0.25, "batch_size": 8}
    # Inline, several ranks would share one generator.
    one = replay_train(algo, launcher="local" if "learners" in settings else "inline", **settings)
    two = replay_train(algo, launcher="local", actors={"processes": 2, "loops": 2}, **settings)
    assert one.summary["updates"] == 24
    assert one.summary["weights_digest"] == two.summary["weights_digest"]


class Wide(Counter):
    observation_space = Box(0, 255, (1000,), np.float32)

    def obs(self):
        return self.np_random.integers(256, size=1000).astype(np.float32)


@pytest.mark.parametrize("env", [Pixels, Wide])
def test_the_learner_gets_only_a_few_large_observations(replay_train, arrived, env):  # noqa: F811
    run = replay_train("dqn", env=env, replay={"shards": 2}, algo={"updates_per_step": 0.1})
    assert max(size for _, size in arrived) < 200
    mean = asyncrl.load(run).model.state_dict()["preprocess.parts.0.moments.mean"]
    assert mean.mean().item() == pytest.approx(127.5, abs=3)


@pytest.mark.parametrize("repeatable", [True, False])
def test_it_learns(replay_train, repeatable):
    settings = {"replay": {"shards": 2, "prioritized": True}, "repeatable": repeatable}
    run = replay_train("dqn", env=Match, algo={"lr": 0.01}, stop={"steps": 256}, **settings)
    assert asyncrl.evaluate(run, 20)["return_mean"] == 1


class Counting(asyncrl.Sampler):
    rows = 0

    def sample(self, size):
        self.rows += size
        return super().sample(size)

    def state_dict(self):
        return self.rows

    def load_state_dict(self, state):
        self.rows = state


def test_a_resumed_run_has_every_shards_steps_and_sampler(replay_train, capsys):
    run = replay_train("dqn", env=Counter, replay={"shards": 2, "sampler": Counting})
    asyncrl.resume(run, stop={"steps": 192})
    assert "starts from its 2 shards' files" in capsys.readouterr().out
    assert run.summary["updates"] == 160  # No second warm-up.
    samplers = torch.load(run.dir / "checkpoints/step-000000192.pt")["samplers"]
    assert samplers.keys() == {"default", "default/1"} and sum(samplers.values()) >= 160 * 32
    asyncrl.resume(run, stop={"steps": 256}, replay={"shards": 4})
    assert "none was saved with replay.shards=4" in capsys.readouterr().out
    assert (run.dir / "replay/shards-2/1/replay.npz").exists()


def test_the_saved_policy_knows_that_it_was_trained_with_masks(replay_train):
    run = replay_train("dqn", env=Masked, replay={"shards": 2}, algo={"updates_per_step": 0.1})
    assert torch.load(run.dir / "checkpoints/step-000000128.pt")["progress"]["masked"] == [
        "default"
    ]


def test_a_datasets_share_of_a_shards_few_rows_is_right_on_average():
    sampler = asyncrl.WithDataset.__new__(asyncrl.WithDataset)
    sampler.share, sampler.algo = 0.05, asyncrl.DQN.Config(batch_size=64)
    sampler.np_random, sampler.replay = np.random.default_rng(0), Buffer(1)
    ones, no = np.ones((1, 1)), np.zeros((1, 1), bool)
    step = dict.fromkeys(["obs", "next_obs", "action", "reward"], ones)
    sampler.replay.insert(step | {"terminated": no, "truncated": no})
    sampler.dataset = sampler.replay
    ids = np.concatenate([sampler.sample(4).id for _ in range(1000)])
    assert len(ids) == 4000 and (ids < 0).mean() == pytest.approx(0.05, abs=0.01)


class Doubling(asyncrl.Sampler):
    def sample(self, size):
        return super().sample(2 * size)


def test_what_shards_cannot_do_is_refused(replay_train):
    with pytest.raises(ConfigError, match="needs a Loop for each, but the run has 4"):
        replay_train("dqn", env=Counter, replay={"shards": 5})
    with pytest.raises(asyncrl.PartFailed, match="as many rows as it is asked for"):
        replay_train("dqn", env=Counter, replay={"shards": 2, "sampler": Doubling})
