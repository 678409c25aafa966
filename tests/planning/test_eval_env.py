import pytest

import asyncrl
from asyncrl.config.trust import check_trusted
from tests.levels import Levels
from tests.probes import Counter, vector

EVERY = {"every": 64, "episodes": 2}


def test_evaluation_plays_its_own_env_and_is_labelled_by_it(train):
    env = {"factory": Levels, "kwargs": {"level": 1, "marker": "m"}}
    run = train(env=env, eval=EVERY | {"env": {"kwargs": {"level": 7}}})
    assert (run.summary["return_mean"], run.summary["best_eval_return"]) == (1, 7)
    assert "(level=1 marker=m code" in run.head.env
    overrides = [{}, {"env.kwargs.level": 3}, {"eval.env.kwargs.level": 4}, {"eval.env": None}]
    for changes, level in zip(overrides, (7, 3, 4, 1), strict=True):
        assert asyncrl.evaluate(run, 1, **changes)["return_mean"] == level
        assert run.evaluations[-1].head.env == run.head.env.replace("level=1", f"level={level}")
    assert asyncrl.rerun(run.evaluations[1], quiet=True).summary["return_mean"] == 3


@pytest.mark.parametrize(
    ("own", "length"),
    [({"max_steps": 4}, 4), ({"factory": Levels}, 2), (vector(Counter, length=6), 6)],
)
def test_it_may_have_another_limit_or_be_another_env(train, own, length):
    run = train(env={"factory": Counter, "kwargs": {"length": 5}}, eval=EVERY | {"env": own})
    assert (run.summary["length_mean"], run.metrics[-1]["eval/length_mean"]) == (5, length)
    result = asyncrl.evaluate(run, 2)
    assert (result["length_mean"], result["cut_off"]) == (length, 0)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"id": "CartPole-v1"}, "With eval.env, CartPole-v1 has .* must be the same"),
        ({"id": "CartPol-v1"}, "With eval.env: Unknown env id"),
        ({"kwargs": {"levle": 1}}, "With eval.env: .*Did you mean level"),
        ({"max_step": 1}, "Unknown key eval.env.max_step. Did you mean eval.env.max_steps"),
        ("CartPole-v1", "not a group of keys"),
    ],
)
def test_one_that_does_not_fit_is_refused_before_the_run(train, tmp_path, own, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(env=Levels, eval={"env": own})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "config",
    [
        {"eval": {"env": {"id": "theirs:Env-v0"}}},
        {"eval": {"env": {"factory": "theirs.Env"}}},
        {"eval": {"env": {"wrappers": ["theirs.Wrapper"]}}},
        {"eval": {"env": {"kwargs": {"file": "theirs"}}}},
        {"callbacks": "theirs.Callback"},
        {"callbacks": ["theirs.Callback"]},
        {"callbacks": {"name": "theirs.Callback"}},
    ],
)
def test_code_that_a_pulled_run_names_there_or_as_a_callback_needs_trust(tmp_path, config):
    (tmp_path / "config.yaml").write_text("{}")
    (tmp_path / "pulled.json").write_text('{"id": "0123456789abcdef"}')
    with pytest.raises(asyncrl.ConfigError, match="theirs"):
        check_trusted(asyncrl.Run(tmp_path), config, trust=False)
