"""What commit 6e69390 stored. `expected.json` has what that commit's own code made of each run."""

from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

import asyncrl
from asyncrl.experiments import compare
from tests.sharing import serve, unpack

RUNS = "ppo", "pixels", "sac", "agents", "subclass"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("format-1")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_loads_evaluates_and_resumes(expected, name, capsys):
    run, then = asyncrl.Run(f"runs/{name}"), expected[name]
    policy = asyncrl.load(run, policy="agent_1" if name == "agents" else None)
    space = policy.model.observation_space
    assert policy.value(np.ones(space.shape, space.dtype)) == pytest.approx(then["value"], rel=1e-4)
    assert asyncrl.evaluate(run, 2)["returns"] == pytest.approx(then["returns"], rel=1e-4)
    updates = run.summary["updates"]
    summary = asyncrl.resume(run, stop={"steps": 320}).summary
    assert (run.id, summary["env_steps"]) == (then["id"], 320) and summary["updates"] > updates
    assert ("starts from replay.npz" in capsys.readouterr().out) == (name == "sac")


def test_a_shipped_class_is_read_by_its_public_name(expected):
    assert "asyncrl.loops.loop.Loop" in Path("runs/ppo/config.yaml").read_text()
    config = asyncrl.Run("runs/ppo").config
    assert [config[x]["_target_"] for x in ("algo", "loop")] == ["asyncrl.PPO", "asyncrl.Loop"]


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_and_a_new_seed_of_it_are_one_group(expected, name):
    old = asyncrl.Run(f"runs/{name}")
    changes = {"seed": 1, "run": {"dir": "runs/new"}, "replay": {"save": True}}
    new = asyncrl.train(OmegaConf.merge(old.config, changes), quiet=True)
    (group,) = compare.group([old, new])
    assert (group.label, len(group.counted)) == (name.upper(), 2)
    # What a registry's site groups by.
    first, second = ({k: x for k, x in y.settings.items() if x is not None} for y in group.counted)
    assert first == second


def check_registry(registry, expected):
    plain = asyncrl.pull(expected["ppo"]["id"], registry, "plain")
    assert asyncrl.evaluate(plain, 2)["returns"] == expected["ppo"]["returns"]
    agent = asyncrl.get_agent(registry, "mine", trust=True).enable_version("v1")
    assert asyncrl.evaluate(agent.run, 2, trust=True)["returns"] == expected["subclass"]["returns"]


def test_a_yaml_registry_gives_its_runs_and_agents(expected):
    check_registry("registry.yaml", expected)


def test_a_web_registry_gives_its_runs_and_agents(expected, shell):
    check_registry(serve(shell, "web")[1], expected)
