"""What commit a1798f3 stored. `expected.json` has what that commit's own code made of each run."""

import json
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import asyncrl
from asyncrl.cli import main
from asyncrl.experiments import compare
from asyncrl.runs import checkpoints
from asyncrl.runs.replay_file import ReplayFiles
from tests.sharing import TOKEN, contents, serve, unpack

RUNS = "subclass", "sac", "her", "sweep/0", "sweep/1"
PUBLISHED = "subclass", "her", "sweep/0", "sweep/1"
NOTES = "It counts its batches."

WITNESS = """
import json, pathlib, asyncrl

class Witness(asyncrl.Callback):
    def on_end(self, metrics):
        own = self.learner
        held = [own.prepared, vars(own.totals), own.trace.tolist(), own.probe.bias.item()]
        pathlib.Path("held.json").write_text(json.dumps(held))
"""


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("format-2")


def check_policy(run, then):
    policy = asyncrl.load(run, trust=True)
    for step in then["steps"]:
        obs = step["obs"]
        obs = {k: np.array(x) for k, x in obs.items()} if isinstance(obs, dict) else np.array(obs)
        np.testing.assert_allclose(policy.act(obs), step["action"], rtol=1e-4, atol=1e-6)
        assert policy.value(obs) == pytest.approx(step["value"], rel=1e-4, abs=1e-6)


def rewards_in_replay(run):
    files = ReplayFiles(run.dir, run.config, run.summary["env_steps"])
    return np.concatenate([x["default"]["fields"]["reward"] for x in files.read()])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_acts_as_it_did(expected, name):
    run, then = asyncrl.Run(f"runs/{name}"), expected[name]
    assert (run.id, run.summary, len(run.metrics)) == (then["id"], then["summary"], then["rows"])
    check_policy(run, then)
    assert asyncrl.evaluate(run, 2)["returns"] == pytest.approx(then["returns"], rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_under_its_id_with_its_metrics(expected, name):
    run, then = asyncrl.Run(f"runs/{name}"), expected[name]
    rows = run.metrics
    summary = asyncrl.resume(run, stop={"steps": 384}, quiet=True).summary
    assert (run.id, summary["status"], summary["env_steps"]) == (then["id"], "finished", 384)
    assert summary["updates"] > then["summary"]["updates"] and run.metrics[: len(rows)] == rows


@pytest.mark.parametrize("name", ["sac", "her"])
def test_saved_replay_is_kept_and_trained_on_at_once(expected, name):
    run, then = asyncrl.Run(f"runs/{name}"), expected[name]
    summary = asyncrl.resume(run, stop={"steps": 384}, quiet=True).summary
    assert summary["updates"] == then["summary"]["updates"] + 128 // 4
    rewards, steps = rewards_in_replay(run), then["replay"]["steps"]
    assert len(rewards) >= steps + 128
    assert rewards[:steps].sum() == pytest.approx(then["replay"]["reward"])


def test_a_subclass_and_a_callback_go_on_from_what_they_held(expected, tmp_path, monkeypatch):
    """It had trained on four batches, and its callback adds 3 for each."""
    Path("witness.py").write_text(WITNESS)
    monkeypatch.syspath_prepend(tmp_path)
    callbacks = {"witness": {"_target_": "witness.Witness"}}
    run = asyncrl.resume("runs/subclass", stop={"steps": 384}, callbacks=callbacks, quiet=True)
    prepared, totals, trace, bias = json.loads(Path("held.json").read_text())
    assert (prepared, totals, trace) == (6, {"batches": 6, "sizes": [1, 2, 3, 4, 5, 6]}, [3, 3])
    assert bias == pytest.approx(-0.0107, abs=1e-4)
    saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find())
    assert saved["callbacks"]["states"]["tally"] == {"total": 18}


def test_a_finished_sweep_keeps_its_trials_and_takes_another_seed(expected):
    before = [contents(Path(f"runs/sweep/{x}")) for x in "01"]
    command = json.loads(Path("runs/sweep/sweep.json").read_text())["command"]
    main._run([word.replace("seed=0,1", "seed=0,1,2") for word in command])
    assert [contents(Path(f"runs/sweep/{x}")) for x in "01"] == before
    (group,) = compare.group([asyncrl.Run(f"runs/sweep/{x}") for x in "012"])
    assert len(group.counted) == 3


def check_registry(registry, expected):
    for number, name in enumerate(PUBLISHED):
        run = asyncrl.pull(expected[name]["id"], registry, f"pulled-{number}")
        assert (run.summary, len(run.metrics)) == (
            expected[name]["summary"],
            expected[name]["rows"],
        )
        check_policy(run, expected[name])
    agent = asyncrl.get_agent(registry, "mine", trust=True).enable_version("v1")
    assert (agent.run.id, agent.run.head.notes) == (expected["subclass"]["id"], NOTES)
    asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    assert asyncrl.publish(run, registry) == run.id
    assert asyncrl.pull(run.id, registry, "again").summary["env_steps"] == 192


def test_a_yaml_registry_gives_its_runs_and_agents_and_takes_more(expected):
    check_registry("registry.yaml", expected)


def test_a_web_registry_lists_and_gives_its_runs_and_takes_more(expected, shell, monkeypatch):
    monkeypatch.setenv("ASYNCRL_TOKEN", TOKEN)
    with urllib.request.urlopen(url := serve(shell, "web")[1]) as page:
        html = page.read().decode()
    assert NOTES in html and all(expected[name]["id"] in html for name in PUBLISHED)
    check_registry(url, expected)
