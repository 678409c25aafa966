import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import ConfigError
from asyncrl.data import take
from asyncrl.replay.buffer import Buffer
from asyncrl.replay.sum_tree import SumTree
from asyncrl.runs.replay_file import ReplayFiles
from tests.probes import counted


class Game:
    """One env's stream of steps, with stacked frames as Gymnasium's wrapper pads them."""

    def __init__(self, env, random, ending, frame=(8, 8), depth=4, tampering=0.0, resets=False):
        self.env, self.random, self.ending, self.frame = env, random, ending, frame
        self.depth, self.tampering, self.resets = depth, tampering, resets
        self.obs, self.log = None, []

    def draw(self):
        return self.random.integers(0, 256, (1, *self.frame), np.uint8)

    def step(self):
        idle = self.resets and self.obs is None
        if self.obs is None or self.random.random() < self.tampering:
            self.obs = self.draw().repeat(self.depth, 0)
            if self.log:
                self.log[-1]["cut"] = True
        obs, self.obs = self.obs, np.concatenate([self.obs[1:], self.draw()])
        terminated, truncated = (self.random.random(2) < self.ending / 2) & (not idle)
        step = {
            "obs": {"image": obs, "sum": obs.sum(dtype=np.float64)},
            "next_obs": {"image": self.obs, "sum": self.obs.sum(dtype=np.float64)},
            "action": np.int64(len(self.log)),
            "next_action_mask": self.random.random(3) < 0.5,
            "reward": np.float32(self.random.normal()),
            "terminated": terminated,
            "truncated": truncated | idle,
            "env": np.int64(self.env),
            "valid": np.bool_(not idle),
        }
        self.log.append(step | {"cut": terminated or truncated})
        self.obs = None if terminated or truncated else self.obs
        return step


def play(games, time):
    def stack(steps):
        first = steps[0]
        return (
            {k: stack([x[k] for x in steps]) for k in first}
            if isinstance(first, dict)
            else np.array(steps)
        )

    return stack([stack([game.step() for game in games]) for _ in range(time)])


def check_against_the_logs(batch, games, n_step, gamma):
    for i in range(len(batch.reward)):
        row = take(batch, i)
        steps = []
        for step in games[row["env"]].log[row["action"] :][:n_step]:
            steps.append(step)
            if step["cut"]:
                break
        first, last = steps[0], steps[-1]
        assert first["valid"]
        np.testing.assert_equal(row["obs"], first["obs"])
        for key in ("next_obs", "next_action_mask", "terminated", "truncated"):
            np.testing.assert_equal(row[key], last[key])
        reward = sum(gamma**k * x["reward"] for k, x in enumerate(steps))
        assert row["reward"] == pytest.approx(reward, abs=1e-5)
        assert row["discount"] == pytest.approx(gamma ** len(steps) * (not last["terminated"]))


@settings(max_examples=60)
@given(
    capacity=st.integers(15, 60),
    n_step=st.integers(1, 5),
    ending=st.sampled_from([0, 0.2, 1]),
    tampering=st.sampled_from([0, 0.2]),
    resets=st.booleans(),
    alpha=st.sampled_from([0, 0.6]),
    inserts=st.lists(
        st.tuples(st.sets(st.integers(0, 2), min_size=1), st.integers(2, 5)),
        min_size=1,
        max_size=25,
    ),
    smaller=st.integers(1, 80),
)
def test_samples_equal_a_naive_reference_also_after_saving(
    tmp_path_factory, capacity, n_step, ending, tampering, resets, alpha, inserts, smaller
):
    random, buffer = np.random.default_rng(0), Buffer(capacity, n_step, 0.9, alpha, seed=0)
    games = [Game(i, random, ending, tampering=tampering, resets=resets) for i in range(3)]
    folder, config = tmp_path_factory.mktemp("run"), {"env": {}, "replay": {"save": True}}
    order, files = [], ReplayFiles(folder, config, 0)
    for envs, time in inserts:
        steps = play([games[i] for i in sorted(envs)], time)
        order += zip(steps["env"][steps["valid"]], steps["action"][steps["valid"]], strict=True)
        before = buffer.inserted
        buffer.insert(steps)
        check_against_the_logs(buffer.sample(10), games, n_step, 0.9)
        files.add({"own": buffer.state_dict(count := buffer.inserted - before)}, {"own": count})
    files.commit(0, {"own": len(buffer)}, {})
    loaded = Buffer(min(smaller, capacity), n_step, 0.9, 0.5, seed=0)
    for part in ReplayFiles(folder, config, 0).read():
        loaded.extend(part["own"])
    for each, size in [(buffer, capacity), (loaded, min(capacity, smaller))]:
        batch = each.sample(2000)
        assert set(zip(batch.env, batch.action, strict=True)) == set(order[-size:])
        check_against_the_logs(each.sample(30), games, n_step, 0.9)


@pytest.mark.parametrize(
    ("ending", "rewards", "discounts"),
    [("truncated", [1.75, 1.5, 1], [0.125, 0.25, 0.5]), ("terminated", [1.75, 1.5, 1], [0, 0, 0])],
)
def test_a_return_stops_with_its_episode_and_only_a_time_limit_bootstraps(
    ending, rewards, discounts
):
    buffer = Buffer(10, n_step=5, gamma=0.5, seed=0)
    for _ in range(2):
        buffer.insert(counted(3, ending=ending))
    batch = buffer.sample(100)
    rows = zip(batch.obs[:, 0], batch.reward, batch.discount, batch.next_obs[:, 0], strict=True)
    assert set(rows) == set(zip([0, 1, 2], rewards, discounts, [3] * 3, strict=True))


def test_10000_atari_steps_take_71_mb_and_stay_exact_where_the_ring_wraps():
    random, buffer = np.random.default_rng(0), Buffer(10_000, n_step=3, gamma=0.9, alpha=0.6)
    games = [Game(i, random, 0.002, frame=(84, 84)) for i in range(4)]
    for round_number in range(400):
        buffer.insert(play(games, 8))
        for game in games if round_number < 300 else ():
            game.log[:] = [{}] * len(game.log)  # Or the reference itself would take 700 MB.
    assert len(buffer) == 10_000
    assert 70.5e6 < buffer.nbytes < 72.5e6
    batch = buffer.sample(1000)
    assert batch.obs["image"].dtype == np.uint8
    check_against_the_logs(type(batch)(take(batch, batch.action >= 2400)), games, 3, 0.9)


def test_memory_is_flat_once_the_buffer_is_full():
    random, buffer, sizes = np.random.default_rng(0), Buffer(200), []
    games = [Game(i, random, 0.3, resets=True) for i in range(4)]
    for _ in range(300):
        buffer.insert(play(games, 4))
        sizes.append(buffer.nbytes)
    assert sizes[-1] <= 1.1 * sizes[50]


def test_a_capacity_that_cannot_fit_is_refused_with_both_sizes():
    steps = play([Game(0, np.random.default_rng(0), 0, frame=(84, 84))], 1)
    with pytest.raises(ConfigError, match=r"needs 7,2\d\d\.\d GB.*there are [\d.,]+ GB"):
        Buffer(10**9).insert(steps)


@given(st.lists(st.floats(1e-12, 1e12), min_size=100, max_size=100))
def test_the_sum_tree_never_gives_an_empty_slot(weights):
    tree = SumTree(500)
    tree.set(np.arange(100), np.array(weights))
    slots = tree.find(np.array([0, tree.total, np.nextafter(tree.total, 0), tree.total * 1.01]))
    assert slots[0] == 0 and (slots < 100).all()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any))
def test_the_sum_tree_agrees_with_a_running_sum(weights):
    tree = SumTree(len(weights))
    tree.set(np.arange(len(weights)), 5.0)
    tree.set(np.arange(len(weights)), np.array(weights))
    masses = np.arange(sum(weights)) + 0.5
    assert tree.find(masses).tolist() == np.searchsorted(np.cumsum(weights), masses).tolist()


def shares(buffer):
    return np.bincount(buffer.sample(40_000).obs[:, 0].astype(int)) / 40_000


def test_priorities_set_the_chances_and_the_weights_undo_them():
    buffer = Buffer(500, alpha=1, seed=0)
    buffer.insert(counted(3))
    buffer.update_priorities([0, 1, 2], [1, 1, 2])
    assert shares(buffer) == pytest.approx([0.25, 0.25, 0.5], abs=0.01)
    for beta, weight in [(1, 0.5), (0.5, 0.5**0.5), (0, 1)]:
        batch = buffer.sample(2, 100, beta=beta)
        assert batch.weight == pytest.approx(np.where(batch.id == 2, weight, 1))
    buffer.insert(counted(1, start=3))
    assert shares(buffer) == pytest.approx([1 / 6, 1 / 6, 1 / 3, 1 / 3], abs=0.01)
    loaded = Buffer(4, alpha=1, seed=0)
    loaded.extend(buffer.state_dict())
    loaded.set_priorities(buffer.priorities())
    assert shares(loaded) == pytest.approx(shares(buffer), abs=0.02)


@pytest.mark.parametrize("priority", [np.nan, np.inf, -1])
def test_an_odd_priority_is_refused_and_changes_nothing(priority):
    buffer = Buffer(4, alpha=1, seed=0)
    buffer.insert(counted(2))
    with pytest.raises(ValueError, match="must be finite and at least 0"):
        buffer.update_priorities([0, 1], [100, priority])
    assert shares(buffer) == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize("cleared", [False, True])
def test_a_late_priority_does_not_reach_a_newer_step(cleared):
    buffer = Buffer(4, alpha=1, seed=0)
    buffer.insert(counted(4))
    ids = buffer.sample(2).id
    if cleared:
        buffer.clear()
        buffer.update_priorities(ids, [1000, 1000])
    buffer.insert(counted(4))
    buffer.update_priorities(ids, [1000, 1000])
    assert shares(buffer) == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.ones(3)}, r"\[time, batch\]"),
        (
            {"action": np.ones((2, 1))},
            r"action must be a numpy array that starts with the axes \[3, 1\]",
        ),
        ({"weight": np.ones((3, 1))}, "Give yours another name"),
        ({"reward": np.full((3, 1), np.nan)}, "NaN"),
        ({"terminated": np.zeros((3, 1))}, "bools"),
        ({"next_obs": np.zeros((3, 1, 1))}, "same shapes and dtypes"),
        ({"extras": {"x": np.zeros((3, 1))}}, r"extras\['x'\] is float64\[\] now, and was missing"),
    ],
)
def test_odd_steps_are_refused_and_the_buffer_goes_on(change, message):
    buffer = Buffer(10)
    buffer.insert(counted(3))
    with pytest.raises(ValueError, match=message):
        buffer.insert(counted(3) | change)
    buffer.insert(counted(3))
    assert len(buffer) == 6
