"""Config files that are named in another way than Hydra reads, and text beyond the locale."""

import pytest
import yaml

import asyncrl
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError
from tests.sharing import write


@pytest.mark.parametrize(
    ("file", "folder", "name", "word", "message"),
    [
        ("exp.YAML", None, "exp.YAML", "", r"Rename \S+/exp.YAML to exp.yaml"),
        ("exp.yml", None, "exp.yml", "", r"Rename \S+/exp.yml to exp.yaml"),
        ("exp.txt", None, "exp.txt", "", r"Rename \S+/exp.txt to exp.yaml"),
        ("c/exp.yml", "c", "exp", "", r"Rename \S+/exp.yml to exp.yaml"),
        ("c/exp.yaml", "c", "exp.yml", "", r"no exp.yml in \S+/c. Did you mean exp\?"),
        ("exp.yaml", None, "exp.YAML", "", r"no file exp.YAML.* Did you mean exp.yaml\?"),
        ("exp.yaml", None, "exp", "", r"no file exp\..* Did you mean exp.yaml\?"),
        ("x", None, None, "env=cartpole.yaml", r"Write env=cartpole\.$"),
        ("x", None, None, "env=cartpole.", r"Write env=cartpole\.$"),
        ("x", None, None, "env=cartpol.", r"Did you mean cartpole\?"),
        ("x", None, None, "algo=sac.yml", r"Write algo=sac\.$"),
        ("x", None, None, "env=conf/env/maze.yaml", "--config-dir DIR env=maze"),
        ("c/env/maze.YAML", "c", None, "env=maze", "Rename"),
        ("c/env/cartpole.yml", "c", None, "env=cartpole", "Rename"),
        ("c/tuned/ppo/cartpole.yml", "c", None, "env=cartpole", "Rename"),
        ("c/experiment/big.yml", "c", None, "+experiment=big", "Rename"),
        ("c/experiment/big.yaml", "c", None, "+experiment=big.yaml", r"Write experiment=big\.$"),
    ],
)
def test_a_misnamed_file_or_choice_gets_its_own_fix(
    tmp_path, monkeypatch, file, folder, name, word, message
):
    monkeypatch.chdir(write(tmp_path, {file: "seed: 1\n"}))
    with pytest.raises(ConfigError, match=message):
        Composer(folder, name).compose(overrides.parse(word.split())[0])


SMALL = "env=CartPole-v1 actors.loops=2 algo.rollout=8 algo.batch_size=16 stop.steps=16"
FAILING = """
import asyncrl
class Failing(asyncrl.Loop):
    async def run_episode(self):
        raise ValueError("th\\xe9")
"""


@pytest.fixture
def ascii_shell(shell):
    shell.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (shell.folder / "exp.yaml").write_text("run:\n  name: café\n", encoding="utf-8")
    return lambda text, **options: shell("asyncrl", *text.split(), **options)


def test_a_name_beyond_the_locale_is_kept(ascii_shell, tmp_path):
    ascii_shell(f"train --config-name exp.yaml {SMALL} launcher=inline")
    (folder,) = (tmp_path / "runs").iterdir()
    assert asyncrl.Run(folder).summary["name"] == "café"


@pytest.mark.slow
def test_typed_names_paths_and_errors_may_be_beyond_the_locale(ascii_shell, tmp_path):
    ascii_shell(f"train -m {SMALL} seed=0,1 run.name=café run.dir=thé --jobs=1")
    assert asyncrl.Run(tmp_path / "thé/1").summary["name"] == "café"
    assert "2 finished" in ascii_shell("resume thé").stdout
    assert r"caf\xe9" in ascii_shell("runs list").stdout
    printed = ascii_shell("train --config-name exp.yaml --cfg").stdout
    assert yaml.safe_load(printed)["run"]["name"] == "café"
    write(tmp_path, {"failing.py": FAILING})
    ascii_shell(f"train {SMALL} loop=failing.Failing run.dir=failed faults.restarts=0", code=1)
    assert "thé" in (tmp_path / "failed/logs/error.log").read_text(encoding="utf-8")
    (tmp_path / "exp.yaml").write_text("run:\n  dir: café\n", encoding="utf-8")
    assert "PYTHONUTF8=1" in ascii_shell(f"train --config-name exp.yaml {SMALL}", code=2).stderr
