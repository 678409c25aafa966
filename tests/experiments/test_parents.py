"""Runs are seeds of each other by what they started from, wherever that lay."""

import shutil

import asyncrl
from asyncrl.experiments import compare


def members(runs):
    return {frozenset(x.id for x in group.entries) for group in compare.group(runs)}


def check_groups(*expected):
    """Also of an evaluation of each."""
    for run in (x for runs in expected for x in runs):
        asyncrl.evaluate(run, 1)
    for each in (expected, [[x.evaluations[0] for x in runs] for runs in expected]):
        found = members([x for runs in each for x in runs])
        assert found == {frozenset(x.id for x in runs) for runs in each}


def test_one_parent_at_several_paths_is_one_group_that_is_named_after_it(train, tmp_path):
    parent = train(env="cartpole")
    saved = max(parent.dir.glob("checkpoints/step-*.pt"))
    copies = shutil.copytree(parent.dir, tmp_path / "copy"), shutil.copy(saved, tmp_path / "a.pt")
    paths = parent.dir, saved, *copies
    runs = [train(env="cartpole", init_from=x, seed=i) for i, x in enumerate(paths)]
    runs.append(asyncrl.rerun(runs[0], seed=9, quiet=True, run={"dir": tmp_path / "again"}))
    check_groups(runs, [parent])
    labels = [x.label for x in compare.group([*runs, parent])]
    digest = runs[0].head.inputs[0].sha256[:12]
    assert labels == [f"init_from={parent.id}@{digest}", "init_from=null"]


def test_other_weights_at_one_path_are_other_groups(train, tmp_path):
    parent, runs = train(env="cartpole"), []
    for seed in (0, 1):
        saved = max(parent.dir.glob("checkpoints/step-*.pt"))
        paths = parent.dir, shutil.copy(saved, tmp_path / "a.pt")
        runs.append(
            [train(env="cartpole", init_from=x, seed=2 * seed + i) for i, x in enumerate(paths)]
        )
        asyncrl.resume(parent, stop={"steps": 256 + seed}, quiet=True)
    check_groups(*runs)


def test_recorded_datasets_are_told_apart_by_their_recordings(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(home := tmp_path / "datasets"))
    expert = train(env="cartpole")

    def clone(dataset, seed):
        small = {"launcher": "inline", "stop": {"steps": 100}, "eval": {"every": None}}
        own = {"algo": {"dataset": str(dataset)}, "run": {"dir": tmp_path / f"clone-{seed}"}}
        return asyncrl.train("bc", env="cartpole", seed=seed, quiet=True, **small, **own)

    asyncrl.record(expert, "expert-v0", 2)
    first = clone("expert-v0", 0)
    moved = clone(shutil.move(home / "expert-v0", tmp_path / "moved"), 1)
    asyncrl.record(expert, "expert-v0", 3)
    check_groups([first, moved], [clone("expert-v0", 2)])
