import json
import os
import signal

import pexpect
import psutil
import pytest

import asyncrl
from asyncrl import cpu
from asyncrl.cli.sweep_display import SweepDisplay
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError
from asyncrl.experiments import shares
from asyncrl.experiments.executor import Executor
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.sweep import run_sweep
from asyncrl.experiments.sweep_folder import open_sweep
from asyncrl.experiments.trial import Trial
from asyncrl.launch.program import open_launcher
from asyncrl.planning.planner import make_plan
from asyncrl.training.display import Display
from tests.sweeping import SMALL, have_gone, kill, saved_steps, summary, trials

SWEEP = "asyncrl", "train", "-m", *SMALL, "run.dir=sweep", "checkpoint.seconds=0", "--jobs=2"


def sweep_here(*words):
    """In this process, one trial after another."""
    grid = overrides.parse([*SMALL, "launcher=inline", "stop.steps=64", *words], multirun=True)

    def start(session):
        session.run(open_launcher("inline"), Display(quiet=True))

    run_sweep(Composer(), grid, SweepDisplay(), None, start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "whole_tree"), [("inline", True), ("local", True), ("local", False)]
)
def test_a_killed_sweep_goes_on_with_no_trial_lost_or_repeated(
    shell, tmp_path, launcher, whole_tree
):
    root, slow = tmp_path / "sweep", [tmp_path / "slow-1", tmp_path / "slow-2"]
    for file in slow:
        file.touch()
    words = "+env.kwargs.name=0,1,2,3", "stop.steps=2048", f"launcher={launcher}"
    process = shell.start(*SWEEP, *words)
    shell.wait_until(lambda: saved_steps(root / "1") and saved_steps(root / "2"), 200)
    children = kill(process, whole_tree)
    shell.wait_until(lambda: have_gone(children), 30)
    cores = [set(json.loads((tmp_path / f"cores-{x}").read_text())) for x in (1, 2)]
    assert cpu.cores() == 1 or not cores[0] & cores[1]
    assert "1 waiting" in shell("asyncrl", "status", "sweep").stdout
    done, saved = (root / "0/summary.json").stat().st_mtime_ns, saved_steps(root / "1")
    first_rows = [row for row in asyncrl.Run(root / "1").metrics if row["env_steps"] <= saved]
    for file in slow:
        file.unlink()

    assert shell("asyncrl", "resume", "sweep").stdout.endswith("\n4 finished.\n")
    runs = [asyncrl.Run(path.parent) for path in sorted(root.glob("*/config.yaml"))]
    assert [run.config["env"]["kwargs"]["name"] for run in runs] == [0, 1, 2, 3]
    assert [len(run.record.starts) for run in runs] == [1, 2, 2, 1]
    assert (root / "0/summary.json").stat().st_mtime_ns == done
    assert f"Going on from step {first_rows[-1]['env_steps']:,}" in (
        (root / "1/logs/train.log").read_text()
    )
    assert runs[1].metrics[: len(first_rows)] == first_rows
    assert {(run.summary["env_steps"], run.summary["updates"]) for run in runs} == {(2048, 64)}


@pytest.mark.slow
def test_ctrl_c_saves_every_trial_under_a_live_table_and_leaves_no_process(shell, tmp_path):
    words = [*SWEEP[1:], "seed=0,1,2", "stop.steps=1e9", "checkpoint.seconds=60", "compile=false"]
    terminal = pexpect.spawn(
        "asyncrl", words, cwd=tmp_path, env=shell.env | {"TERM": "xterm"}, timeout=200
    )
    with terminal:
        terminal.expect("2 running, 1 waiting")
        folders = [tmp_path / "sweep/0", tmp_path / "sweep/1"]
        while not all(summary(x)["env_steps"] for x in folders):
            terminal.expect("2 running")
        assert "in use by another command" in shell("asyncrl", *words, code=2).stderr
        children = psutil.Process(terminal.pid).children(recursive=True)
        terminal.kill(signal.SIGINT)
        terminal.expect("2 interrupted, 1 waiting")
        terminal.expect("To go on: asyncrl resume")
        assert terminal.wait() == 130
    assert all(saved_steps(x) == summary(x)["env_steps"] > 0 for x in folders)
    assert have_gone(children) and not list(shell.temp.iterdir())


@pytest.mark.slow
def test_a_trial_that_ends_its_process_fails_alone_and_is_tried_again(shell, tmp_path):
    (tmp_path / "exit-0").touch()
    words = *SWEEP, "+env.kwargs.name=0,1", "stop.steps=64", "launcher=inline", "--jobs=1"
    assert "1 of 2 trials failed" in shell(*words, code=1).stderr
    assert [summary(tmp_path / f"sweep/{x}")["status"] for x in (0, 1)] == ["failed", "finished"]
    (tmp_path / "exit-0").unlink()
    assert shell(*words).stdout.endswith("\n2 finished.\n")


def test_a_sweep_goes_on_only_with_the_settings_that_it_had(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep_here("seed=0,1", "run.dir=sweep")
    before = (tmp_path / "sweep/sweep.json").read_text()
    with pytest.raises(ConfigError, match=r"algo\.lr=0\.001 and not 0\.5"):
        sweep_here("seed=0,1", "run.dir=sweep", "algo.lr=0.5")
    assert (tmp_path / "sweep/sweep.json").read_text() == before
    (tmp_path / "sweep").rename(tmp_path / "moved")
    (tmp_path / "moved/sweep.json").unlink()  # As older versions left a local sweep.
    sweep_here("seed=0,1,2", "run.dir=moved", "faults.restarts=5")
    assert [len(asyncrl.Run(f"moved/{x}").record.starts) for x in range(3)] == [1, 1, 1]


def test_a_trial_that_was_killed_before_it_wrote_its_settings_starts_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep_here("seed=0,1", "run.dir=sweep")
    (folder := tmp_path / "sweep/2").mkdir()
    for name in (".lock", "run.json", "summary.json", "notes.txt"):
        (folder / name).write_text("{}")
    with pytest.raises(ConfigError, match="never overwritten"):
        sweep_here("seed=0,1,2", "run.dir=sweep")
    (folder / "notes.txt").unlink()
    sweep_here("seed=0,1,2", "run.dir=sweep")
    assert summary(folder)["status"] == "finished"


def test_a_sweep_never_takes_a_folder_that_holds_something_else(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ConfigError, match="never overwritten"):
        sweep_here("seed=0,1", f"run.dir={tmp_path}")
    assert [x.name for x in tmp_path.iterdir()] == ["thesis.tex"]


def test_trials_with_folders_of_their_own_are_not_run_twice(tmp_path):
    for _ in range(2):
        sweep_here("seed=0,1", f"run.dir={tmp_path}/seed${{seed}}")
    assert [len(asyncrl.Run(x).record.starts) for x in sorted(tmp_path.iterdir())] == [1, 1]


@pytest.mark.parametrize(
    ("words", "slots"),
    [
        ("", 8),
        ("actors.processes=3", 2),
        ("actors.processes=30", 1),
        ("actors.processes=3 launcher=inline", 8),
        ("learners.threads=4", 2),
        ("algo=dqn replay.capacity=5e7 stop.steps=1e9", 2),
    ],
)
def test_as_many_trials_run_at_once_as_fit_in_cores_and_memory(monkeypatch, words, slots):
    monkeypatch.setattr(cpu, "cores", lambda: 8)
    monkeypatch.setattr(shares.memory, "total", lambda: 16 << 30)
    (changes,) = overrides.parse(["env=CartPole-v1", *words.split()])
    assert shares.count_slots([make_plan(Composer().compose(changes))]) == slots


def test_slots_get_equal_shares_of_the_cores_and_the_gpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 5, 8})
    monkeypatch.setattr(cpu, "cores", lambda: 5)
    assert [shares.cores_of(slot, 2) for slot in range(2)] == [[2, 3], [4, 5]]
    assert [shares.cores_of(slot, 6) for slot in range(6)] == [[2], [3], [4], [5], [8], [2]]
    plan = make_plan(Composer().compose(overrides.parse(["env=cartpole"])[0]))
    assert shares.gpu_environment([plan], 1, 2) == {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    plan.device = "cuda"
    assert shares.gpu_environment([plan], 1, 2) == {"CUDA_VISIBLE_DEVICES": "6"}


def test_the_executor_trains_only_what_is_due_and_a_refused_trial_fails_alone(tmp_path):
    sweep_here("seed=0,1", f"run.dir={tmp_path}")
    (changes,) = overrides.parse([*SMALL, "launcher=inline", "stop.steps=64"])
    plan, trained, ended = make_plan(Composer().compose(changes)), [], []

    def train(session):
        trained.append(session.run(open_launcher("inline"), Display(quiet=True)).dir.name)

    def trial_of(entry):
        if entry.dir == "refused":
            raise ConfigError("These values do not go together.")
        return Trial(tmp_path / entry.dir, plan.values)

    with open_sweep(tmp_path, "train") as sweep:
        entries = sweep.journal.trials
        entries += [Entry("refused"), Entry("pruned", verdict="pruned"), Entry("new", error="old")]
        with Executor(sweep, [plan], SweepDisplay(), None, 5, train_here=train).open() as executor:
            executor.run(entries, trial_of, ended.append)
    assert trained == ["new"] and ended == entries
    errors = {x["dir"]: x["error"] for x in trials(tmp_path) if "error" in x}
    assert errors == {"refused": "These values do not go together."}
