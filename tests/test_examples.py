"""Each example is run by the command in its docstring."""

import ast
import json
import runpy
import shlex
from pathlib import Path

import pytest

import asyncrl
from asyncrl.runs import checkpoints

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(shell, tmp_path):
    def run(name, *more):
        text = ast.get_docstring(ast.parse((EXAMPLES / name).read_text()))
        command = shlex.split(text.partition("\n\n")[2].replace("\\\n", ""))
        shell(*command, *more, "run.dir=run")
        return asyncrl.Run(tmp_path / "run")

    return run


@pytest.mark.slow
def test_the_novelty_remote_counts_the_steps_of_every_actor(example, shell):
    run = example("novelty.py", "stop.steps=20_000", "actors.processes=2")
    saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find())
    assert sum(saved["services"]["novelty"]["visits"].values()) >= run.summary["env_steps"]
    assert 0 < run.metrics[0]["loop/bonus"] <= 1
    assert run.summary["return_mean"] <= -100
    assert "Mean return" in shell("asyncrl", "eval", run.dir, "--episodes", "2").stdout


@pytest.mark.slow
def test_the_auxiliary_head_learns_beside_the_policy(example):
    run = example("auxiliary_loss.py", "stop.steps=30_000", "algo.spin_coef=0.2")
    assert run.metrics[-1]["learner/spin_loss"] < run.metrics[0]["learner/spin_loss"] / 3
    assert run.summary["return_mean"] > 80


@pytest.mark.slow
def test_the_new_algorithm_learns(example):
    run = example("a2c.py", "stop.score=150", "stop.window=20")
    assert run.summary["stopped_by"] == "stop.score"


def test_remotes_batch_work_that_is_not_rl(shell):
    words = shell("python", EXAMPLES / "nearest_neighbours.py").stdout.split()
    assert words[:3] == ["5000", "of", "5000"]
    assert int(words[-2]) < 500


def test_self_play_fills_its_pool_and_reports_win_rates(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "self_play.py"))
    settings = {"algo.snapshot_every": 1, "eval.every": None, "launcher": "inline"}
    run = example["train"](steps=4096, run={"dir": tmp_path}, quiet=True, **settings)
    assert 0 < run.metrics[-1]["loop/wins_against_past"] < 1
    assert 0.2 < asyncrl.evaluate(run, 30)["metrics"]["wins_against_random"] <= 1
    heads = {
        name: asyncrl.load(run, policy=name).model.value_head.bias for name in example["POLICIES"]
    }
    assert heads["first"] == 0 != heads["main"]
    assert any(heads[name] == heads["main"] for name in example["PAST"])


@pytest.mark.slow
def test_an_env_of_tensors_learns(example):
    assert example("torch_env.py").summary["return_mean"] > -15


@pytest.mark.slow
def test_the_predictor_of_rnd_learns_beside_the_policy(example):
    rows = example("rnd.py", "stop.steps=20_000").metrics
    assert rows[-1]["learner/predictor_loss"] < rows[0]["learner/predictor_loss"] / 3
    assert rows[-1]["learner/bonus"] > 0


@pytest.mark.slow
def test_a_pretrained_model_calls_the_directory_and_its_learner_agrees_with_it(example):
    run = example("directory.py", "algo.batch_size=16", "algo.max_lag=0", "stop.steps=1")
    assert run.summary["length_mean"] > 1
    assert run.metrics[0]["learner/log_prob_gap"] < 1e-3


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_a_pretrained_model_learns_to_sort_numbers_that_it_has_not_seen(example):
    run = example("sorting.py", "checkpoint.keep=100")
    held_out = {"episodes": 200, "env": {"kwargs": {"held_out": True}}}
    before, after = (asyncrl.evaluate(run, checkpoint=x, **held_out) for x in (0, "last"))
    assert after["return_mean"] > before["return_mean"] + 0.25


@pytest.mark.slow
def test_an_agent_that_knows_only_openais_client_calls_its_tool_through_the_address(example):
    assert "asyncrl" not in (EXAMPLES / "parcel_agent.py").read_text()
    run = example("train_agent.py", "algo.max_lag=0", "stop.steps=1")
    assert run.metrics[0]["loop/calls"] > 1
    assert run.metrics[0]["loop/agent_errors"] == 0
    assert run.metrics[0]["learner/log_prob_gap"] < 1e-3


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_an_agent_learns_to_track_parcels_that_it_has_not_seen(example, shell):
    run = example("train_agent.py", "checkpoint.keep=100")
    command = "asyncrl", "eval", run.dir, "--json", "--episodes=100", "+env.kwargs.held_out=true"
    before, after = (json.loads(shell(*command, f"--checkpoint={x}").stdout) for x in (0, "last"))
    assert after["return_mean"] > before["return_mean"] + 0.25
