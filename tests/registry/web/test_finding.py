"""Telling runs apart, and finding them by what was typed to start them."""

import pytest
import yaml

from asyncrl.runs.record import Code, Start
from tests import sharing, website
from tests.website import cells, ticks

CONFIGS = {
    "pole": {
        "env": {"id": "CartPole-v1", "kwargs": {"mass": 2, "mode": "very hard"}},
        "model": {"hidden": [32, 32]},
        "loop": {"_target_": "maze.Walk"},
        "checkpoint": {"keep": 1},
        "stop": {"steps": 30000},
        "seed": 1,
    },
    "state": {"env": {"id": "cheetah-run", "backend": "dm_control"}, "seed": 2},
    "pixels": {
        "env": {"id": "cheetah-run", "backend": "dm_control", "pixels": True, "frame_skip": 2}
        | {"resize": [84, 84], "frame_stack": 3, "kwargs": {"shadows": False}},
        "model": {"hidden": [32, 32, 32]},
        "seed": 3,
    },
    "own": {"env": {"factory": "maze.Maze"}, "algo": {"_target_": "asyncrl.SAC"}, "seed": 4},
}
SEARCHES = {
    "env=cartpole": ["pole"],
    "env=CartPole-v1": ["pole"],
    "env=cheetah_run": ["state"],
    "env=cheetah_run_pixels": ["pixels"],
    "env=maze.Maze algo=sac": ["own"],
    "env=my_preset": ["own"],
    "env=acrobot": [],
    "model.hidden=[32, 32]": ["pole"],
    "model.hidden=[32,32]": ["pole"],
    "'model.hidden=[32, 32]' seed=1": ["pole"],
    'model.hidden="[32, 32, 32]" env.pixels=True': ["pixels"],
    "model.hidden=[32]": [],
    "+env.kwargs.mass=2.0 stop.steps=30_000": ["pole"],
    "env.kwargs.mode='very hard'": ["pole"],
    "env.kwargs={mass:2, mode: very hard}": ["pole"],
    "env.kwargs={mass:3}": [],
    "loop=maze.Walk checkpoint.keep=1 run.name=pole": ["pole"],
    "seed=2,3": ["state", "pixels"],
    "it's": ["own"],
    "a={ b=[ c=' d={[1]:2} e={a:!!bool}": [],
    f"seed={',' * 190}": [],
    "a " * 100: ["pole", "state", "pixels", "own"],
}


def made_runs(made, configs, **fields):
    files = ({"config.yaml": yaml.dump(x).encode()} for x in configs)
    return [made.run(i, x, **fields) for i, x in enumerate(files)]


def test_a_search_takes_settings_as_the_command_line_does(site, tmp_path):
    runs = made_runs(made := sharing.Made(), CONFIGS.values())
    for run, name in zip(runs, CONFIGS, strict=True):
        run.name = name
    runs[-1].notes = "It's mine."
    runs[-1].starts = [Start("2026", ["asyncrl", "train", "env=my_preset"], Code(), {}, {})]
    website.fill(tmp_path / "registry", runs, made)
    names = {x.id: x.name for x in runs}
    found = {q: [names[x] for x in ticks(site, "run", q=q, sort="oldest")] for q in SEARCHES}
    assert found == SEARCHES


@pytest.mark.parametrize("page", ["/?view=runs", "/?view=groups", "/leaderboard?env=Env-v0"])
def test_rows_that_differ_never_look_the_same(site, tmp_path, page):
    base = dict.fromkeys("abcdefghij", 0) | {"path": "long/" * 40}
    configs = [base, *(base | {key: 1} for key in "abcdefghij")]
    configs += [base | {"path": base["path"] + end} for end in "xy"]
    configs += [base | dict.fromkeys("abcde", 2) | {"j": x} for x in (0, 1)]
    website.fill(tmp_path / "registry", made_runs(made := sharing.Made(), configs), made)
    path, _, query = page.partition("?")
    rows = [x.partition("made")[2] for x in cells(site, "name", path, **dict([query.split("=")]))]
    assert len(set(rows)) == len(configs)
    assert all(any(f"{key}=1" in x for x in rows) for key in "abcdefghij")
    assert max(x.count("=") for x in rows) == 5


def test_a_killed_runs_curve_is_drawn_and_a_damaged_one_is_named(site, tmp_path):
    made, rows = sharing.Made(), b'{"env_steps": 1, "return_mean": 2}\n'
    killed, damaged = (
        made.run(i, {"metrics.jsonl": rows + x}) for i, x in [(1, b"{"), (2, b"{\n")]
    )
    website.fill(tmp_path / "registry", [killed, damaged], made)
    assert site.get(f"/runs/{killed.id}/curve.png").headers["content-type"] == "image/png"
    assert "curves.png" in site.get(f"/compare?run={killed.id}").text
    for path in (f"/runs/{damaged.id}", f"/compare?run={damaged.id}"):
        assert f"metrics.jsonl of {damaged.id} is damaged" in site.get(path).text
