import pytest

import asyncrl
from tests.probes import MODES, Counter, transitions, vector


class Varied(Counter):
    def reset(self, *, seed=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.choice([1, 100]))
        return result


def test_every_counted_episode_is_whole_however_often_it_is_evaluated(train):
    run = train(
        env={"factory": Counter, "kwargs": {"length": 10}},
        algo={"rollout": 4, "batch_size": 16},
        eval={"every": 16, "episodes": 3},
    )
    scores = [row["eval/return_mean"] for row in run.metrics if "eval/return_mean" in row]
    assert len(scores) > 1
    assert set(scores) == {10}
    for episodes in (1, 7, 7):
        assert asyncrl.evaluate(run, episodes)["returns"] == [10] * episodes


def test_short_episodes_are_not_favoured(train):
    run = train(env=Varied)
    side_by_side = asyncrl.evaluate(run, 40, actors={"loops": 16})["returns"]
    assert side_by_side == asyncrl.evaluate(run, 40, actors={"loops": 1})["returns"]
    assert 10 < side_by_side.count(100) < 30


def test_evaluation_runs_the_users_loop_on_other_envs_and_stores_nothing(record):
    class Marking(asyncrl.Loop):
        async def run_episode(self):
            self.env.length = 3 if self.training else 50
            self.log("index", self.index)
            await super().run_episode()

    run, batches = record(env=Counter, loop=Marking, eval={"every": 32, "episodes": 1})
    assert max(obs for obs, *_ in transitions(batches)) == 2
    assert (run.metrics[-1]["eval/return_mean"], run.metrics[-1]["eval/index"]) == (50, 4)
    assert (run.summary["return_mean"], run.metrics[-1]["eval/env_steps"]) == (3, 128)


def test_an_endless_episode_is_cut_off_with_a_warning(train, capsys):
    run = train(env={"factory": Counter, "kwargs": {"length": -1}})
    assert run.summary["return_mean"] is None
    assert asyncrl.evaluate(run, 2, eval={"max_steps": 30})["returns"] == [30, 30]
    assert "eval.max_steps=30 cut off 2 of 2 episodes" in capsys.readouterr().err


def test_evaluation_is_deterministic_unless_asked_not_to_be(train):
    run = train(env="CartPole-v1")
    greedy, again = (asyncrl.evaluate(run)["returns"] for _ in range(2))
    assert greedy == again != asyncrl.evaluate(run, deterministic=False)["returns"]


@pytest.mark.parametrize("mode", MODES)
def test_the_rest_of_a_vector_envs_episode_that_was_cut_off_is_no_episode(train, mode):
    run = train(env=(env := vector(Counter, mode, length=7)))
    result = asyncrl.evaluate(run, 5, env=env, eval={"max_steps": 5}, actors={"loops": 2})
    assert result["lengths"] == [5] * 5


def test_an_evaluation_is_of_the_runs_own_policy_and_max_steps_replaces_an_ids_limit(train):
    run = train(env={"id": "Pendulum-v1", "max_steps": 230})
    assert asyncrl.evaluate(run, 1)["lengths"] == [230]
    with pytest.raises(asyncrl.ConfigError, match="cannot change init_from"):
        asyncrl.evaluate(run, init_from=run.dir)
