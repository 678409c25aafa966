"""Which modules count as the user's own."""

import sys
from pathlib import Path

import pytest

from asyncrl.runs import modules, snapshot
from tests.sharing import write

LIBRARY = {"shelf/__init__.py": "", **{f"shelf/part{i}.py": "" for i in range(20)}}
RECORD = {"shelf-1.0.dist-info/RECORD": "shelf/__init__.py,,\nshelf-1.0.dist-info/RECORD,,\n"}


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """A folder in PYTHONPATH, from which the current folder's `game` imports many names."""
    imports = "".join(f"from shelf.part{i} import thing\n" for i in range(20))
    monkeypatch.chdir(write(tmp_path / "project", {"game.py": f"import mine\n{imports}"}))
    folder = write(tmp_path / "beside", LIBRARY | {"mine.py": ""})
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), str(folder), *sys.path])
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder


@pytest.mark.parametrize("metadata", [RECORD, {"shelf-1.0-py3.egg-info/top_level.txt": "shelf\n"}])
def test_a_package_installed_in_pythonpath_is_neither_saved_nor_copied_for_a_job(beside, metadata):
    write(beside, metadata)
    assert set(modules.find({"env": {"factory": "game.Game"}})) == {"game.py", "mine.py"}
    copied = {x.name for _, *files in snapshot.find_code() for x in files if x.suffix == ".py"}
    assert copied == {"game.py", "mine.py"}


def test_a_project_under_development_is_saved_whole_and_walked_once(beside, monkeypatch):
    write(beside, {"shelf.egg-info/top_level.txt": "shelf\n"})
    walks, rglob = [], Path.rglob
    monkeypatch.setattr(Path, "rglob", lambda path, x: walks.append(path) or rglob(path, x))
    assert set(modules.closure(["game"])) == {"game.py", "mine.py", *LIBRARY}
    assert walks == [beside / "shelf"]


def test_a_huge_package_from_elsewhere_is_named_and_not_saved(beside, monkeypatch):
    write(beside, {"shelf/table.py": "#" * 6_000_000})
    with pytest.warns(UserWarning, match="shelf has 6 MB of Python, so it counts as a library"):
        assert set(modules.closure(["game"])) == {"game.py", "mine.py"}
    monkeypatch.chdir(beside)
    assert "shelf/table.py" in modules.closure(["shelf"])
