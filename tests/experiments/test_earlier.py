"""A command that is given again never reports other trials as its own."""

import shutil
import sys

import pytest
import yaml

import asyncrl
from asyncrl.cli import main
from asyncrl.errors import ConfigError
from tests.sweeping import trials

MINE = """
import gymnasium, numpy as np, asyncrl

class Paid(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), 1.0, True, False, {}

class Walk(asyncrl.Loop):
    def __init__(self, pace=1):
        super().__init__()

class Store(asyncrl.Remote):
    pass

class Watch(asyncrl.Callback):
    def __init__(self, every=1):
        super().__init__()
    def on_batch(self, metrics):
        pass
"""
SMALL = "env=swept.Paid launcher=inline actors.loops=2 algo.rollout=8 algo.batch_size=32"
SMALL += " model.hidden=[4] stop.steps=64"
SWEEP = f"train -m {SMALL} seed=0,1 run.dir=out"
TUNE = f"tune {SMALL} algo.lr=0.1,0.2 run.dir=out --trials=1 --seeds=0"
PBT = f"pbt {SMALL} algo.lr=0.1,0.2 run.dir=out --population=2 --generations=2 --jobs=1"
HYDRA = f"{SWEEP} hydra.output_subdir=.kept"
COMMANDS = pytest.mark.parametrize(
    "command",
    [SWEEP, HYDRA, *(pytest.param(x, marks=pytest.mark.slow) for x in (TUNE, PBT))],
    ids=["sweep", "hydra", "tune", "pbt"],
)


@pytest.fixture
def give(tmp_path, monkeypatch):
    """Runs a command in this process, beside the module `swept`."""
    (tmp_path / "swept.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda command: main._run(command.split())
    sys.modules.pop("swept", None)


def starts():
    return {x["dir"]: len(asyncrl.Run(f"out/{x['dir']}").record.starts) for x in trials("out")}


@COMMANDS
def test_a_new_or_removed_class_or_argument_is_refused(give, command):
    watch = "callbacks.watch=swept.Watch"
    give(f"{command} {watch}")
    before = starts()
    for words, key in {
        f"{watch} loop=swept.Walk": "loop._target_",
        f"{watch} services.store=swept.Store": "services.store._target_",
        f"{watch} callbacks.other=swept.Watch": "callbacks.other._target_",
        f"{watch} callbacks.watch.every=2": "callbacks.watch.every",
        "": "callbacks.watch._target_",
    }.items():
        with pytest.raises(ConfigError, match=f"{key}=.*not set"):
            give(f"{command} {words}")
    give(f"{command} {watch}")
    assert starts() == before


def test_a_new_sampler_is_refused(give):
    give(command := f"{SWEEP} algo=dqn algo.train_every=16")
    with pytest.raises(ConfigError, match=r"replay\.sampler\._target_=.*asyncrl\.Sequences"):
        give(f"{command} replay.sampler=asyncrl.Sequences")


def test_a_trial_that_lacks_a_newer_setting_counts_as_having_its_default(give, tmp_path):
    give(SWEEP)
    for path in tmp_path.glob("out/*/config.yaml"):
        config = yaml.safe_load(path.read_text())
        del config["precision"]
        path.write_text(yaml.safe_dump(config))
    give(SWEEP)
    with pytest.raises(ConfigError, match="precision=auto and not bf16"):
        give(f"{SWEEP} precision=bf16")


@COMMANDS
def test_edited_code_is_refused_unless_the_finished_trials_are_to_be_kept(give, tmp_path, command):
    give(command)
    before = starts()
    (tmp_path / "swept.py").write_text(f"# A comment changes nothing.\n{MINE}")
    give(command)
    (tmp_path / "swept.py").write_text(MINE.replace("1.0, True", "2.0, True"))
    with pytest.raises(ConfigError, match=r"swept\.py changed.*--keep-finished"):
        give(command)
    with pytest.warns(UserWarning, match=r"swept\.py changed"):
        give(f"{command} --keep-finished")
    assert starts() == before


def test_an_edited_data_file_is_refused(give, tmp_path):
    (tmp_path / "map.txt").write_text("..#")
    give(command := f"{SWEEP} run.include=[map.txt]")
    (tmp_path / "map.txt").write_text("#..")
    with pytest.raises(ConfigError, match=r"map\.txt changed"):
        give(command)


@COMMANDS
@pytest.mark.parametrize("file", ["", "/checkpoints/step-000000064.pt"], ids=["run", "checkpoint"])
def test_a_parent_counts_by_its_weights_and_not_by_its_path(give, command, file):
    give(f"train {SMALL} run.dir=parent")
    give(f"{command} init_from=parent{file}")
    before = starts()
    shutil.move("parent", "moved")
    if file:
        shutil.copyfile(f"moved{file}", "alone.pt")
    give(f"{command} init_from={'alone.pt' if file else 'moved'}")
    assert starts() == before
    give(f"train {SMALL} run.dir=parent seed=5")
    with pytest.raises(ConfigError, match="other weights than init_from"):
        give(f"{command} init_from=parent{file}")


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--lowest", "--metric=length_mean"])
def test_a_population_that_has_replaced_members_keeps_its_ranking(give, words):
    give(PBT)
    with pytest.raises(ConfigError, match="already stopped trials by --metric return_mean"):
        give(f"{PBT} {words}")
