"""`asyncrl runs compare` and `plot` on made-up runs, whose right figures are known."""

import csv
import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from asyncrl import ConfigError
from asyncrl.cli import runs
from asyncrl.cli.arguments import make_parser
from asyncrl.runs.folder import write_config, write_summary


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Makes a run for each score, with a curve that rises to it from 0."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def make(scores, algo="PPO", env="A", seed=0, steps=100, status="finished", lr=0.1, **more):
        for own, score in enumerate(scores, seed):
            (folder := tmp_path / f"runs/{next(numbers)}").mkdir(parents=True)
            config = {"algo": {"_target_": f"asyncrl.{algo}", "lr": lr}, "env": {"id": env}}
            config |= {"seed": own, "stop": {"window": 20}, "run": {"dir": str(folder)}}
            write_config(folder, config | more)
            last = {"env_steps": steps, "episodes": 50, "return_mean": score}
            write_summary(folder, {"name": "made", "status": status, **last})
            rows = {"env_steps": 0, "return_mean": 0}, last
            (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))

    return make


@pytest.fixture
def command(capsys):
    """Gives what it printed, and the rows of its CSV."""

    def run(line):
        name, *words = shlex.split(line)
        arguments = make_parser().parse_args(["runs", name, *words, "--csv", "out.csv"])
        getattr(runs, f"run_runs_{name}")(arguments)
        with Path("out.csv").open() as file:
            return capsys.readouterr().out, list(csv.DictReader(file))

    return run


def columns(rows, *names, **only):
    def cell(text):
        return round(float(text), 6) if re.fullmatch(r"-?[\d.]+", text) else text

    return [tuple(cell(x[name]) for name in names) for x in rows if only.items() <= x.items()]


def test_groups_are_ranked_by_their_iqm_which_one_lucky_seed_does_not_move(add, command):
    add([1, 2, 3, 1000], lr=0.1)
    add([5, 5, 5, 5], lr=0.2)
    output, rows = command("compare runs")
    assert columns(rows, "algo.lr", "iqm", "mean") == [(0.2, 5, 5), (0.1, 2.5, 251.5)]
    assert columns(rows, "low", "high")[0] == (5, 5)
    assert "A (training, last 20 episodes):" in output and "fewer than 10 seeds" in output
    assert columns(command("compare runs --lowest")[1], "iqm") == [(2.5,), (5,)]


def test_an_algorithm_with_a_preset_for_each_task_is_one_group_across_them(add, command):
    for algo, env, lr, scores in [
        ("PPO", "A", 0.1, [10, 20, 30]),
        ("PPO", "B", 0.2, [-100, 0, 300]),
        ("DQN", "A", 0.3, [90, 90, 90]),
        ("DQN", "B", 0.4, [100, 100, 100]),
    ]:
        add(scores, algo, env, lr=lr)
    Path("scores.csv").write_text("task,low,high\nA,0,100\nB,-100,100\nC,0,1\n")
    output, rows = command("compare runs --reference scores.csv")
    # PPO has 0, .1, .2, .3, .5 and 2.
    expected = [("DQN", 6, 0.95), ("PPO", 6, 0.275)]
    assert columns(rows, "group", "runs", "iqm", task="all tasks") == expected
    assert "For DQN, PPO, these differ between tasks: algo.lr." in output
    _, rows = command("plot runs --reference scores.csv --panels across --out a.svg")
    assert columns(rows, "group", "runs", "iqm", x="100.0") == expected
    assert "95% stratified" in Path("a.svg").read_text()

    output, rows = command("compare runs")
    assert "A 0 to 90, B -100 to 300" in output
    assert columns(rows, "iqm", task="all tasks", group="DQN") == [(0.75,)]
    Path("scores.csv").write_text("task,low,high\nA,0,100\n")
    with pytest.raises(ConfigError, match="no line for the task B"):
        command("compare runs --reference scores.csv")


def test_a_group_that_lacks_a_task_has_no_score_across_tasks(add, command):
    add([1, 2], "PPO", "A"), add([1, 2], "PPO", "B"), add([9, 9], "DQN", "A")
    add([9], "DQN", "B", status="failed")
    output, rows = command("compare runs")
    assert columns(rows, "group", "low", task="all tasks") == [("PPO", "")]
    assert "DQN has no score across tasks: it has none on B." in output
    assert "fewer than 3 seeds has no interval" in output


def test_a_task_whose_scores_are_all_equal_cannot_be_normalised(add, command):
    add([0, 0], env="A"), add([1, 2], env="B")
    output, rows = command("compare runs")
    assert columns(rows, "task") == [("A",), ("B",)] and "runs on A give no range" in output
    with pytest.raises(ConfigError, match="--panels across needs"):
        command("plot runs --panels across")


def test_failed_unfinished_nan_and_repeated_runs_are_named_and_do_not_count(add, command):
    add([100, 2, 3, None])
    add([1], run={"name": "again"})
    add([50], seed=4, status="failed"), add([50], seed=5, status="interrupted", steps=10)
    reasons = "0 (same seed as runs/4)", "3 (no return_mean)", "5 (failed)", "6 (interrupted)"
    for line, last in (("compare runs", {}), ("plot runs --out a.svg", {"x": "100.0"})):
        output, rows = command(line)
        assert columns(rows, "runs", "iqm", **last) == [(3, 2)]
        assert all(f"Left out: runs/{x}." in output for x in reasons)


def test_runs_of_unequal_length_are_pointed_out(add, command):
    add([10, 10]), add([4], seed=2, steps=40)
    output, rows = command("compare runs")
    assert "differ in length: 40 to 100 env steps" in output
    assert columns(rows, "min_steps", "max_steps") == [(40, 100)]
    output, rows = command("plot runs --out a.svg")
    assert columns(rows, "x", "iqm") == [(0, 0), (40, 4)]
    assert "ends with its shortest run, at 40. Its longest goes on to 100." in output


def test_tasks_of_unequal_length_are_drawn_by_the_share_of_each(add, command):
    add([5], env="A"), add([7], env="B", steps=1000)
    _, rows = command("plot runs --panels across --out a.svg")
    assert columns(rows, "x", "iqm") == [(0, 0), (1, 1)]
    assert rows[0]["x_unit"] == "share of each task's env steps"


def test_a_live_run_is_drawn_if_its_group_has_no_other(add, command):
    add([3], status="running")
    output, rows = command("plot runs --out a.svg")
    assert columns(rows, "iqm")[-1] == (3,) and "has no finished run" in output


def test_the_user_can_say_what_makes_a_group_and_a_task(add, command):
    add([1], level=1), add([3], seed=1, level=1, launcher="slurm"), add([5], level=2)
    output, rows = command("compare runs --by algo --tasks level --rename PPO Ours")
    assert columns(rows, "group", "task", "iqm")[:2] == [
        ("Ours", "A level=1", 2),
        ("Ours", "A level=2", 5),
    ]
    assert "The runs of Ours on A level=1 differ in launcher." in output
    for options, cause in {
        "--by algo": "one seed and would be in one group, but differ in level",
        "--by algo.rl": "Did you mean algo.lr",
        "--by algo,level --rename PPO X": "names no group, task or metric",
        "--by level --rename level=1 level=2": "two groups or tasks one name",
        "--out a.jpg": "must end in",
        "--width nan": "from 2.5 to 20",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            command(f"compare runs {options}")


def test_an_empty_setting_that_older_runs_lack_splits_no_group(add, command):
    add([1]), add([2], seed=1, callbacks=[])
    assert columns(command("compare runs")[1], "runs") == [(2,)]


@pytest.mark.parametrize("line", ["compare --out a.pdf", "plot --out a.svg", "plot --out a.png"])
def test_the_same_runs_in_any_order_give_the_same_bytes(add, command, line):
    add([1, 5, 2, 9, 4], lr=r"$\frac$"), add([3, 1, 8])
    file = line.split()[-1]
    first = command(f"{line} runs")[1], Path(file).read_bytes()
    backwards = " ".join(f"runs/{x}" for x in reversed(range(8)))
    assert (command(f"{line} {backwards}")[1], Path(file).read_bytes()) == first
    assert b"/Type3" not in first[1] and b"CreationDate" not in first[1]


def test_a_table_needs_no_scipy_and_says_what_its_intervals_need(add, command, monkeypatch):
    add([1, 2, 3])
    monkeypatch.setitem(sys.modules, "scipy", None)
    output, rows = command("compare runs")
    assert columns(rows, "iqm", "low") == [(2, "")] and "pip install scipy" in output
