import sys

import pytest

from tests import sharing


@pytest.fixture
def registry(shell, monkeypatch):
    monkeypatch.setenv("ASYNCRL_TOKEN", sharing.TOKEN)
    return sharing.serve(shell)[1]


@pytest.fixture(params=["file", "web"])
def place(request, tmp_path):
    web = request.param == "web"
    return request.getfixturevalue("registry") if web else tmp_path / "shared/runs.yaml"


@pytest.fixture
def maze(tmp_path, monkeypatch, train):
    """Trains in a project of the user's own, which is the current folder."""
    monkeypatch.chdir(project := sharing.write(tmp_path / "project", sharing.MAZE))
    monkeypatch.syspath_prepend(project)
    yield lambda **more: train(
        **{"env": "maze.Maze", "loop": "maze.Walk", "run.include": ["maps"]} | more
    )
    for name in ("maze", "prizes", "prizes.table"):
        sys.modules.pop(name, None)


@pytest.fixture
def bandit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sharing.commit(folder := tmp_path / "bandit", sharing.BANDIT)
    return folder
