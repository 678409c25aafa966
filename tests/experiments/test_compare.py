import csv
import json
import subprocess
import sys

import pytest

import asyncrl
from asyncrl.experiments import compare
from asyncrl.runs.folder import write_config, write_summary


@pytest.fixture
def sweep(tmp_path):
    trials = [(0.1, 0, 1.0), (0.1, 1, 3.0), (0.2, 0, 5.0), (0.2, 1, None), ("=1+1", 0, 0.0)]
    for number, (lr, seed, score) in enumerate(trials):
        (folder := tmp_path / f"sweep/{number}").mkdir(parents=True)
        write_config(folder, {"algo": {"lr": lr}, "seed": seed, "run": {"dir": str(folder)}})
        status = "failed" if score is None else "finished"
        name = "[bold]\x1b[31m@name"
        write_summary(folder, {"name": name, "status": status, "return_mean": score or 0.0})
        rows = [{"env_steps": i, "return_mean": i, "learner/loss": i * number} for i in (1, 2)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_sweep_is_grouped_over_seeds_and_ranked_without_its_failed_trial(sweep, shell, tmp_path):
    output = shell("asyncrl", "runs", "compare", "sweep", "--csv", "out.csv").stdout
    assert "Left out: sweep/3 (failed)." in output
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(x["algo.lr"], x["runs"], x["mean"], x["failed"]) for x in rows] == [
        ("0.2", "1", "5.0", "1"),
        ("0.1", "2", "2.0", "0"),
        ("'=1+1", "1", "0.0", "0"),
    ]
    assert float(rows[1]["std"]) == pytest.approx(2**0.5)
    words = "asyncrl", "runs", "compare", "sweep", "--lowest", "--metric"
    assert "algo.lr=0.1" in shell(*words, "learner/loss").stdout.splitlines()[5]
    assert "Did you mean learner/loss" in shell(*words, "learner/los", code=2).stderr
    shell("asyncrl", "runs", "plot", "sweep", "--out", "curves.svg")
    assert "algo.lr=0.1 (2 seeds)" in (tmp_path / "curves.svg").read_text()


def test_runs_in_a_folder_are_listed_and_remembered_and_their_names_stay_text(sweep, shell):
    output = shell("asyncrl", "runs", "list", "sweep").stdout
    assert output.count(r"[bold]\x1b[31m@name") == 5 and "\x1b" not in output
    assert len(json.loads(shell("asyncrl", "runs", "list", "--json").stdout)) == 5


def test_show_gives_the_lineage(train, shell):
    second = train(env="cartpole", init_from=(first := train(env="cartpole")))
    third = train(env="cartpole", init_from=second)
    output = shell("asyncrl", "runs", "show", third.id).stdout
    assert f"\n  init_from: {second.id}" in output and f"\n    init_from: {first.id}" in output
    assert f"Used by:\n  {second.id}" in shell("asyncrl", "runs", "show", first.dir).stdout


def test_runs_are_found_at_any_depth_and_a_last_value_of_nan_is_no_score(sweep, tmp_path):
    with (tmp_path / "sweep/0/metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 3, "learner/loss": null}\n')
    runs = compare.gather([tmp_path])
    assert len(runs) == 5 and "learner/loss" not in compare.last_values(runs[0])


def test_evaluations_of_other_checkpoints_are_not_taken_for_seeds(train):
    run = train(env="cartpole", checkpoint={"seconds": 0}, stop={"steps": 256})
    first = min(run.dir.glob("checkpoints/step-*.pt"))
    for checkpoint, seed in ((str(first), 0), ("last", 0), ("last", 1)):
        asyncrl.evaluate(run, 1, checkpoint=checkpoint, seed=seed)
    found = compare.Comparison(run.evaluations, compare.Options())
    assert sorted(len(group.counted) for group in found.groups) == [1, 2]
    assert sum("scores one policy more than once" in x for x in found.notes) == 1


@pytest.mark.parametrize("commands", ["runs", "sharing"])
def test_looking_at_runs_and_moving_them_need_no_torch(commands):
    code = f"import asyncrl.cli.{commands}, sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_last_and_the_best_checkpoints_of_seeds_are_two_groups_whatever_their_steps(train):
    stop, evaluations = {"steps": 4096, "score": 1, "window": 5}, []
    for seed in range(3):
        run = train(env="cartpole", seed=seed, stop=stop, eval={"every": 32, "episodes": 1})
        for checkpoint in ("last", "best"):
            asyncrl.evaluate(run, 1, checkpoint=checkpoint)
        evaluations += run.evaluations
    assert len({x.summary["env_steps"] for x in evaluations[::2]}) > 1
    found = {x.label: len(x.counted) for x in compare.group(evaluations)}
    assert found == {"evaluated_steps=best": 3, "evaluated_steps=last": 3}


def test_a_score_that_was_sampled_or_cut_off_is_labelled(train, shell):
    asyncrl.evaluate(run := train(env="Acrobot-v1"), 2, deterministic=False, eval={"max_steps": 9})
    output = shell("asyncrl", "runs", "compare", run.evaluations[0].id).stdout
    assert "(stochastic evaluation, 2 episodes, 2 cut off)" in output
    assert "PPO on Acrobot-v1 is scored on unfinished episodes: 2 cut off." in output
    assert "finished, 2 cut off" in shell("asyncrl", "runs", "list").stdout
