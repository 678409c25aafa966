"""Keys of `info`, and the metrics that stop a run or choose its best checkpoint."""

import pytest

import asyncrl
from asyncrl.runs.checkpoints import Checkpoints, read
from asyncrl.runs.metrics import MetricsFile
from tests.levels import KINDS, Levels
from tests.probes import Counter

STRICT = {"algo": {"max_lag": 0}}


class Valley(asyncrl.Callback):
    """The levels of the batches, and so their returns, are 5, 3, 2, 4, 6 and so on."""

    def on_start(self, metrics):
        self.on_batch(metrics)

    def on_batch(self, metrics):
        batch = metrics["env_steps"] // 32
        self.set_env_attr("level", [5, 3, 2][batch] if batch < 3 else 2 * batch - 2)
        self.log("batch", batch)


class Logging(asyncrl.Loop):
    """In evaluation it logs how many episodes it has played."""

    played = 0

    async def run_episode(self):
        await super().run_episode()
        self.played += 1
        self.log("played", self.played)


def best_step(run):
    return read(Checkpoints(run.dir).find("best"))["progress"]["env_steps"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_chosen_keys_of_each_last_info_are_logged(train, kind):
    keys = {"info_keys": ["is_success", "level"]}
    stop = {"steps": 96, "window": 1000}
    run = train(env=KINDS[kind], run=keys, stop=stop, eval={"every": 1000, "episodes": 8})
    row, wanted = run.metrics[-1], {"info/is_success": 0.5, "info/level": 0}
    assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=0.05)
    assert {key: row[f"eval/{key}"] for key in wanted} == wanted
    assert run.summary["info/level"] == 0
    assert asyncrl.evaluate(run, 8)["metrics"] == wanted


def test_an_episode_that_the_loop_ends_has_the_info_of_its_last_step(train):
    class Short(asyncrl.Loop):
        async def run_episode(self):
            action = await self.agent.act(await self.reset())
            await self.agent.observe(action, await self.step(action))

    assert train(env=Levels, loop=Short, run={"info_keys": ["level"]}).summary["info/level"] == -1


def test_a_key_that_is_missing_or_no_number_is_named(train, capsys):
    with pytest.warns(UserWarning, match=r"info\['text'\] is not one number"):
        run = train(env=Levels, run={"info_keys": ["text", "level", "levle"]})
    assert "info/levle, which has not appeared. Did you mean info/level?" in capsys.readouterr().err
    assert [key for key in run.summary if "/" in key] == ["info/level"]


@pytest.mark.parametrize(
    ("stop", "steps"),
    [
        ({"metric": "info/level", "score": 2, "mode": "min"}, 96),
        ({"score": 3, "mode": "min"}, 64),
        ({"metric": "info/level", "score": 5, "window": 32}, 160),
        ({"metric": "callback/batch", "score": 2}, 64),
        ({"metric": "learner/lr", "score": 0}, 32),
        ({"metric": "loop/played", "score": 1, "window": 40}, 96),
        ({"metric": "eval/played", "score": 2}, 128),
    ],
)
def test_any_metric_stops_a_run(train, capsys, stop, steps):
    settings = {"env": Levels, "loop": Logging, "callbacks": Valley, **STRICT}
    stop = {"steps": None, "window": 8} | stop
    run = train(stop=stop, eval={"every": 64, "episodes": 1}, **settings)
    assert (run.summary["stopped_by"], run.summary["env_steps"]) == ("stop.score", steps)
    assert run.metrics[-1]["eval/env_steps"] == steps
    assert asyncrl.resume(run).summary["env_steps"] == steps
    assert "has already met stop.score" in capsys.readouterr().out


def test_a_metric_of_training_chooses_the_best_checkpoint(train):
    best = {"metric": "info/level", "mode": "min"}
    run = train(env=Levels, callbacks=Valley, checkpoint=best, stop={"window": 8}, **STRICT)
    assert (best_step(run), run.summary["best_score"]) == (96, 2)
    assert run.summary["best_eval_return"] is None
    asyncrl.resume(run, stop={"steps": 160}, quiet=True)
    assert best_step(run) == 96
    asyncrl.resume(run, stop={"steps": 192}, checkpoint="last", **{"checkpoint.mode": "max"})
    assert (best_step(run), run.summary["best_score"]) == (192, 8)


@pytest.mark.parametrize(("mode", "step"), [("min", 32), ("max", 128)])
def test_a_metric_of_evaluation_chooses_the_best_checkpoint(train, mode, step):
    best, evaluation = {"metric": "eval/played", "mode": mode}, {"every": 32, "episodes": 1}
    assert best_step(train(env=Counter, loop=Logging, checkpoint=best, eval=evaluation)) == step


@pytest.mark.parametrize(
    ("name", "known"),
    [("info/success", "return_mean"), ("learner/los", "learner/loss"), ("eval/x", "eval/length")],
)
def test_a_metric_that_never_appears_ends_an_endless_run(train, tmp_path, name, known):
    stop, evaluation = {"steps": None, "metric": name, "score": 1}, {"every": 128, "episodes": 1}
    with pytest.raises(asyncrl.PartFailed, match=f"{name}, which has not.*There are: .*{known}"):
        train(env=Levels, stop=stop, eval=evaluation)
    assert max(Checkpoints(tmp_path / "run-0").by_step()) > 128


def test_with_another_limit_it_is_a_warning(train, capsys):
    run = train(env=Levels, stop={"metric": "loop/x", "score": 1, "steps": 320})
    assert capsys.readouterr().err.count("loop/x, which has not appeared") == 1
    assert run.summary["stopped_by"] == "stop.steps"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": {"metric": "is_success", "score": 1}}, "Did you mean info/is_success"),
        ({"stop": {"metric": "eval/return_mean", "score": 1}}, "Also set eval.every"),
        ({"checkpoint": {"metric": "callback/x"}}, "needs a callback"),
    ],
)
def test_a_metric_that_cannot_appear_is_refused(train, settings, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(env=Levels, **settings)


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_every_evaluation_is_logged_however_rare_the_rows(train, launcher):
    settings = {"eval": {"every": 32, "episodes": 1}, "run": {"log_seconds": 30}}
    run = train(env=Counter, stop={"steps": 320}, launcher=launcher, **settings)
    evaluated = [row["eval/env_steps"] for row in run.metrics if "eval/return_mean" in row]
    assert evaluated == list(range(32, 321, 32))
    assert (steps := [row["env_steps"] for row in run.metrics]) == sorted(steps)


def test_going_back_to_a_checkpoint_keeps_a_late_evaluation_of_earlier_weights(tmp_path):
    file = MetricsFile(tmp_path)
    file.append({"env_steps": 10, "seconds": 1, "learner/loss": 1})
    for steps in (10, 20):
        file.append({"env_steps": steps + 10, "seconds": 2, "eval/env_steps": steps})
    file.rewind(10)
    late = {"env_steps": 10, "seconds": 1, "eval/env_steps": 10}
    assert MetricsFile(tmp_path).read_new()[1:] == [late]
