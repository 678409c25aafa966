import json
import signal

import pytest
import torch

import asyncrl
from asyncrl.planning.planner import make_plan
from tests.compute.cases import CASES, train_case
from tests.config.test_config import compose
from tests.probes import Match

SMALL = ["env=cartpole", "stop.steps=4096", "eval.every=null", "run.dir=run"]


@pytest.mark.parametrize(
    ("line", "from_update", "acting"),
    [
        ("env=cartpole", None, False),
        ("algo=dqn env=cartpole", None, False),
        ("algo=ppo env=halfcheetah", 0, False),
        ("algo=sac env=halfcheetah", 0, True),
        ("algo=sac env=halfcheetah stop.seconds=60", None, False),
        ("algo=sac env=halfcheetah compile=false", None, False),
        ("algo=sac env=halfcheetah launcher=inline", None, False),
        ("env.id=CartPole-v1 stop.seconds=3600", 0, True),
        ("env.id=CartPole-v1 stop.score=475", 20_000, False),
        ("env=cartpole compile=true", 0, True),
        ("env=pong", 0, False),
        ("env=pong stop.steps=100000", None, False),
        ("env=pong stop.steps=100000000", 0, False),
    ],
)
def test_the_settings_decide_what_is_compiled(line, from_update, acting):
    assert make_plan(compose(f"{line} device=cpu")).compiling == (from_update, acting)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile=yes!", "compile='yes!' is not auto, true or false"),
        ("precision=fp16", "precision=fp16 is not a valid choice"),
        ("device=gpu", "Use auto, cpu, cuda or cuda:N"),
        ("device=cuda:99", "device=cuda:99 (needs a GPU|does not exist)"),
        ("device=cuda:1 learners.count=2", "each of learners.count=2 needs its own"),
    ],
)
def test_a_bad_setting_is_refused_with_its_fix(line, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        make_plan(compose(f"env=cartpole {line}"))


@pytest.mark.slow
@pytest.mark.parametrize("words", ["inference=local", "inference=server learners.count=2"])
def test_a_compiled_run_says_so_keeps_its_heartbeats_and_does_not_count_the_wait(shell, words):
    limits = "compile=true", "faults.timeout=5", "faults.restarts=0"
    result = shell("asyncrl", "train", *SMALL, *limits, *words.split())
    assert "Compiling the train and act steps" in result.stdout
    assert "It ran compiled" in result.stdout and "eagerly" not in result.stdout
    summary = json.loads((shell.folder / "run" / "summary.json").read_text())
    assert summary["compiled"] and summary["compile_seconds"] > 0
    assert all(row["seconds"] > 0 for row in asyncrl.Run(shell.folder / "run").metrics)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["pqn", "dqn, recurrent", "sac, recurrent", "iql", "td3bc"])
def test_a_whole_run_trains_the_same_when_compiled(case, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    runs = [train_case(CASES[case], tmp_path / f"{x}", compile=x) for x in (False, True)]
    assert runs[1].summary["compiled"] and runs[1].summary["updates"] > 4
    weights = [asyncrl.load(run).model.state_dict() for run in runs]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_machine_with_no_compiler_runs_eagerly(shell):
    shell.env["CXX"] = "no-such-compiler"
    output = shell("asyncrl", "train", *SMALL, "compile=true").stdout
    assert output.count("The train step runs eagerly because there is no C++ compiler") == 1
    summary = asyncrl.Run(shell.folder / "run").summary
    assert (summary["status"], summary["compiled"]) == ("finished", False)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_compiler(shell):
    stuck = shell.folder / "compiler"
    stuck.write_text(f"#!/bin/sh\ntouch {shell.folder}/compiling\nsleep 3600\n")
    stuck.chmod(0o755)
    shell.env["CXX"] = str(stuck)
    process = shell.start("asyncrl", "train", *SMALL, "stop.steps=2e6")
    shell.wait_until((shell.folder / "compiling").exists, 120)
    process.send_signal(signal.SIGINT)
    assert "Saved at step 0." in "".join(process.communicate(timeout=20))
    assert asyncrl.Run(shell.folder / "run").summary["status"] == "interrupted"


@pytest.mark.parametrize(
    ("name", "model"), [("ppo", {}), ("ppo", {"recurrent": True}), ("dqn", {}), ("sac", {})]
)
def test_bf16_learns(train, replay_train, name, model):
    env = {"factory": Match, "kwargs": {"continuous": name == "sac"}}
    model = model | {"hidden": [128]}  # A narrower layer stays float32.
    settings = {"env": env, "precision": "bf16", "inference": "server", "model": model}
    if name == "ppo":
        run = train(name, algo={"lr": 3e-3, "epochs": 4}, stop={"steps": 512}, **settings)
    else:
        algo = {"lr": 0.01} | ({"temperature": 0.01} if name == "sac" else {})
        run = replay_train(name, algo=algo, stop={"steps": 400}, **settings)
    assert run.summary["precision"] == "bf16"
    assert asyncrl.evaluate(run, 20)["return_mean"] > 0.7
