"""Every algorithm, on envs whose right answers are known."""

import pytest

import asyncrl
from asyncrl.envs.tasks import Recall
from tests.probes import MODES, Constant, Masked, Match, vector

pytestmark = pytest.mark.parametrize("name", ["ppo", "impala", "appo"])


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 2.5)])
@pytest.mark.slow
def test_a_time_limit_is_not_an_ending(train, name, normalize, ending, value):
    algo = {"gamma": 0.9, "lr": 0.01, "lr_schedule": "linear", "normalize_reward": normalize}
    run = train(
        name,
        env={"factory": Constant, "kwargs": {"length": 5, "ending": ending}},
        algo=algo | {"rollout": 20, "batch_size": 80, "epochs": 4},
        stop={"steps": 12_000},
    )
    assert asyncrl.load(run.dir).value([1.0]) == pytest.approx(value, abs=0.3)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("lr", "learns"), [(3e-3, True), (0, False)])
def test_the_policy_learns_to_follow_the_observation(train, name, continuous, lr, learns):
    run = train(
        name,
        env={"factory": Match, "kwargs": {"continuous": continuous}},
        algo={"lr": lr, "lr_schedule": "linear", "batch_size": 128, "epochs": 6},
        model={"log_std": -1.5},
        stop={"steps": 8000 if learns else 1000},
    )
    assert (asyncrl.evaluate(run, 20)["return_mean"] > 0.8) == learns


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_the_resets_of_a_vector_env_do_not_reach_the_value(train, name, mode):
    algo = {"gamma": 0.5, "lr": 0.01, "lr_schedule": "linear", "rollout": 20, "batch_size": 80}
    run = train(
        name, env=vector(Constant, mode, length=2), algo=algo | {"epochs": 4}, stop={"steps": 3000}
    )
    assert asyncrl.load(run).value([1.0]) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.slow
def test_masks_hold_when_acting_and_when_learning(train, name, where, multi, mode):
    kwargs = {"where": where, "multi": multi}
    env = vector(Masked, mode, **kwargs) if mode else {"factory": Masked, "kwargs": kwargs}
    run = train(name, env=env, algo={"max_lag": 0}, inference="server" if multi else "local")
    assert all(row["learner/approx_kl"] == pytest.approx(0, abs=1e-9) for row in run.metrics)
    assert asyncrl.evaluate(run, 5)["lengths"] == [3] * 5
    policy, env = asyncrl.load(run), Masked(**kwargs)
    for seed in range(10):
        obs, info = env.reset(seed=seed)
        env.step(policy.act(obs, info=info))


@pytest.mark.parametrize(
    ("recurrent", "inference", "mode"),
    [(True, "local", None), (True, "server", "NextStep"), (False, "local", None)],
)
@pytest.mark.slow
def test_only_a_recurrent_policy_recalls_a_cue(train, name, recurrent, inference, mode):
    run = train(
        name,
        env=vector(Recall, mode, length=5) if mode else lambda: Recall(5),
        model={"recurrent": recurrent, "hidden": [32]},
        inference=inference,
        actors={"loops": 16},
        algo={"lr": 3e-3, "rollout": 16, "batch_size": 256, "epochs": 2},
        stop={"steps": 25_000, "score": 0.9},
    )
    score = asyncrl.evaluate(run, 100)["return_mean"]
    assert score == 1 if recurrent else 0.35 < score < 0.65
    policy, env, total = asyncrl.load(run), Recall(5), 0
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(5):
            obs, reward, *_ = env.step(policy.act(obs))
        total += reward
    assert (total == 20) == recurrent
