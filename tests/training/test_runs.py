import asyncio
import json
import random
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asyncrl
from asyncrl import ConfigError, seeds
from asyncrl.runs import checkpoints
from tests.probes import Counter


def saved(run, choice="last"):
    return checkpoints.read(checkpoints.Checkpoints(run.dir).find(choice))


def weights(run, choice="last"):
    return asyncrl.load(run, choice).model.state_dict()


class Visits(asyncrl.Remote):
    def __init__(self, start=0):
        self.count = start

    @asyncrl.remote
    def visit(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Visiting(asyncrl.Loop):
    def __init__(self):
        self.played = 0

    async def run_episode(self):
        self.log("visits", await self.services["visits"].visit())
        self.log("played", self.played)
        await super().run_episode()
        self.played += 1

    def state_dict(self):
        return {"played": self.played}

    def load_state_dict(self, state):
        self.played = state["played"]


def test_the_run_folder_holds_the_config_metrics_summary_and_tensorboard(train):
    run = train(env=Counter, algo={"epochs": 3, "minibatch_size": 16})
    summary = json.loads((run.dir / "summary.json").read_text())
    expected = {"status": "finished", "env_steps": 128, "updates": 24, "restarts": 0, "format": 1}
    assert summary.items() >= expected.items()
    assert summary["steps_per_second"] == pytest.approx(128 / summary["seconds"])
    assert [row["env_steps"] for row in run.metrics] == [32, 64, 96, 128]
    assert run.config["algo"]["epochs"] == 3
    board = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    points = [(point.step, point.value) for point in board.Scalars("return_mean")]
    assert points == [(step, 3) for step in (32, 64, 96, 128)]


def test_a_runs_config_trains_the_same_run_again(train, tmp_path):
    run = train(env="cartpole", seed=3)
    again = asyncrl.train(config_dir=run.dir, config_name="config", run={"dir": tmp_path / "again"})
    torch.testing.assert_close(weights(run), weights(again), rtol=0, atol=0)


@pytest.mark.parametrize("inference", ["local", "server"])
@pytest.mark.slow
def test_inline_runs_with_one_seed_give_identical_weights(train, inference):
    def run(seed, seconds):
        return train(
            env="pendulum",
            seed=seed,
            inference=inference,
            loop=Visiting,
            services={"visits": Visits},
            actors={"processes": 2},
            checkpoint={"seconds": seconds},
            eval={"every": 500, "episodes": 1},
            stop={"steps": 2000},
        )

    first = weights(run(1, seconds=1000))
    torch.testing.assert_close(first, weights(run(1, seconds=0.01)), rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(first, weights(run(2, seconds=1000)))


def test_inline_work_leaves_the_callers_random_numbers_alone(train):
    def draw_after(work):
        seeds.seed_globals(7)
        work()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert draw_after(lambda: asyncrl.evaluate(train(env=Counter))) == draw_after(lambda: None)


def test_an_existing_folder_is_never_overwritten(train):
    run = train(env=Counter)
    before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=r"never overwritten.*asyncrl resume"):
        train(env=Counter, run={"dir": run.dir})
    assert {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_resume_goes_on_with_the_step_optimiser_normaliser_schedule_and_user_state(train, launcher):
    services = {"visits": {"_target_": Visits, "start": 1000}}
    algo = {"lr": 0.1, "lr_schedule": "linear"}
    run = train(env=Counter, loop=Visiting, services=services, algo=algo, launcher=launcher)
    before = saved(run)
    assert asyncrl.evaluate(run, 1)["metrics"] == {
        "visits": before["services"]["visits"]["count"] + 1,
        "played": before["loops"][0]["played"],
    }
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    after, rows = saved(run), run.metrics
    assert [row["env_steps"] for row in rows] == list(range(32, 257, 32))
    assert rows[4]["learner/lr"] == pytest.approx(0.05)
    assert rows[4]["loop/visits"] > before["services"]["visits"]["count"] > 1030
    assert rows[4]["loop/played"] >= min(x["played"] for x in before["loops"].values()) > 5
    assert after["learner"]["optimizers"]["default"]["step"][0] == run.summary["updates"] == 8
    assert after["learner"]["modules"]["default"]["preprocess.parts.0.moments.count"] == 256


def test_resuming_from_an_earlier_checkpoint_counts_no_step_twice_and_loses_no_file(train):
    run = train(env=Counter, checkpoint={"seconds": 0})
    asyncrl.resume(run, checkpoint=64, stop={"steps": 96}, quiet=True)
    assert [row["env_steps"] for row in run.metrics] == [32, 64, 96]
    assert saved(run)["progress"]["env_steps"] == 96
    assert saved(run, "superseded-step-000000128.pt")["progress"]["env_steps"] == 128


def test_resuming_a_finished_run_says_what_to_raise(train, capsys):
    run = train(env=Counter)
    before = run.summary
    assert asyncrl.resume(run).summary == before
    assert "higher stop.steps" in capsys.readouterr().out


def test_a_resume_that_does_not_fit_changes_nothing(train):
    run = train(env=Counter)
    before = run.config
    with pytest.raises(ConfigError, match=r"set model.hidden=\[64,64\]"):
        asyncrl.resume(run, model={"hidden": [8]}, stop={"steps": 256})
    assert run.config == before


def test_init_from_takes_the_weights_and_starts_counting_again(train):
    first = train(env=Counter)
    second = train(env=Counter, init_from=first.dir, seed=5, stop={"steps": 32})
    torch.testing.assert_close(weights(second, 0), weights(first))
    assert (second.summary["env_steps"], second.summary["updates"]) == (32, 1)
    with pytest.raises(ConfigError, match="was trained with the observation space"):
        train(env="cartpole", init_from=first.dir)


def test_init_from_can_add_a_head(train):
    class Headed(asyncrl.PPO):
        class Model(asyncrl.ActorCritic):
            def __init__(self, *args):
                super().__init__(*args)
                self.extra = torch.nn.Linear(1, 1)

    first = train(env=Counter)
    start = weights(train(Headed, env=Counter, init_from=first.dir), 0)
    del start["extra.weight"], start["extra.bias"]
    torch.testing.assert_close(start, weights(first))


def test_a_resume_that_fails_at_once_leaves_the_config_that_worked(train):
    class Broken(asyncrl.Loop):
        async def run_episode(self):
            raise KeyError

    run = train(env=Counter)
    with pytest.raises(asyncrl.PartFailed):
        asyncrl.resume(run, stop={"steps": 256}, loop=Broken, quiet=True)
    assert asyncrl.evaluate(run)["return_mean"] == 3


def test_a_score_stops_the_run_only_once_its_window_is_full(train):
    summary = train(env=Counter, stop={"steps": 10**6, "score": 3, "window": 50}).summary
    assert summary["stopped_by"] == "stop.score"
    assert 50 <= summary["episodes"] < 65


def test_a_time_limit_stops_the_run_even_while_it_waits_for_a_batch(train):
    class Stuck(Counter):
        async def step(self, action):
            await asyncio.Event().wait()

    summary = train(env=Stuck, stop={"seconds": 0.2}).summary
    assert (summary["stopped_by"], summary["env_steps"]) == ("stop.seconds", 0)


class SlowLearner(asyncrl.PPO):
    def finish(self, model, batch):
        time.sleep(0.1)


class SlowEnv(Counter):
    def step(self, action):
        time.sleep(0.003)
        return super().step(action)


def test_actors_wait_for_a_slow_learner_and_no_queue_grows(train, tmp_path):
    class Counted(Counter):
        def close(self):
            (tmp_path / f"{id(self)}.steps").write_text(str(self.total))

    run = train(SlowLearner, env=Counted, launcher="local", stop={"steps": 640})
    produced = sum(int(path.read_text()) for path in tmp_path.glob("*.steps"))
    assert 640 <= produced <= 640 + 2 * 32
    assert max(row["policy_lag_max"] for row in run.metrics) == 1


@pytest.mark.parametrize(
    ("algo", "env", "verdict"),
    [
        (SlowLearner, Counter, "Limited by the learner. Raise algo.minibatch_size"),
        (asyncrl.PPO, SlowEnv, "Limited by the env. "),
    ],
)
def test_the_closing_report_names_the_limit_and_a_setting(tmp_path, capsys, algo, env, verdict):
    sizes = {"rollout": 4, "batch_size": 64, "epochs": 1}
    run = asyncrl.train(algo, env=env, algo=sizes, stop={"steps": 640}, run={"dir": tmp_path})
    assert verdict in capsys.readouterr().out
    for shares in run.summary["time"].values():
        assert sum(shares.values()) == pytest.approx(1, abs=0.01)


def test_cuda_is_used_if_it_is_there_and_refused_if_not(train):
    if torch.cuda.is_available():
        assert asyncrl.load(train(env=Counter, device="cuda", launcher="local")).act([0]) in (0, 1)
    else:
        with pytest.raises(ConfigError, match="device=cuda needs a GPU"):
            train(env=Counter, device="cuda")
