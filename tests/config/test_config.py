import pytest

from asyncrl import PPO, ConfigError
from asyncrl.config import overrides
from asyncrl.config import schema as config
from asyncrl.config.compose import Composer
from asyncrl.planning.planner import make_plan


def compose(line, folder=None, name=None):
    (trial,) = overrides.parse(line.split() if isinstance(line, str) else line)
    return Composer(folder, name).compose(trial)


def settings(*args):
    return config.unparse(*config.parse(compose(*args)))


@pytest.mark.parametrize("number", ["1e6", "1_000_000", "1000000", "1.0e+6", "'1e6'"])
def test_a_million_can_be_typed_in_any_way(number):
    assert repr(settings(f"stop.steps={number}")["stop"]["steps"]) == "1000000"


@pytest.mark.parametrize("text", ["007", "a b", "é,1", "x=1;$(y)", "true", "[1]"])
def test_names_and_paths_stay_as_typed(text):
    assert settings([f"run.name={text}"])["run"]["name"] == text


BAD = {
    "env=cartpole algo.gama=0.9": r"Unknown key algo\.gama\. Did you mean algo\.gamma\?",
    "env=cartpole lr=0.1": r"Did you mean algo\.lr\?",
    "env=cartpole actor.loops=2": r"Did you mean actors\.loops\?",
    "env=cartpole +stop.step=5": r"Did you mean stop\.steps\?",
    "env=cartpole algo=pp0": r"Unknown algorithm pp0\. Did you mean ppo\?",
    "env=cartpol": r"Unknown env preset cartpol\. Did you mean cartpole\?",
    "env.id=CartPol-v1": r"Unknown env id CartPol-v1\. Did you mean CartPole-v1\?",
    "env=CartPole-v9": r"Unknown env id CartPole-v9\. Did you mean CartPole-v",
    "algo=ppo": "No env is set",
    "env=cartpole algo.gamma=1.5": r"algo\.gamma=1\.5 is out of range.*at least 0 and at most 1",
    "env=cartpole algo.lr=nan": "out of range",
    "env=cartpole actors.loops=0": "at least 1",
    "env=cartpole actors.loops=2.5": "not a whole number",
    "env=cartpole actors=4": r"group of settings.*actors\.processes",
    "env=cartpole model.hidden=64": r"such as \[64,64\]",
    "env=cartpole model.hidden=[64,": "Check its brackets",
    "env=cartpole stop.steps=1,000": "add --multirun",
    "env=cartpole inference=sever": r"Did you mean server\?",
    "cartpole": "Write key=value",
    "env=cartpole loop._target_=nowhere.Loop": "there is no module nowhere",
    "env=cartpole loop._target_=asyncrl.Lop": r"Did you mean Loop\?",
    "env=cartpole loop._target_=tests.probes.Counter": r"must be a subclass of asyncrl\.Loop",
    "env=cartpole +loop.scale=2": r"Unknown key loop\.scale",
    "env=cartpole +services.a.size=2": r"services\.a names no class",
    "env=cartpole algo=asyncrl.Loop": r"must be a subclass of asyncrl\.Learner",
    "env.factory=my_env.py": r"write my_file\.MyClass",
    "env.factory=tests.probes.Counter +env.kwargs.lenght=3": r"Did you mean length\?",
    "env.factory=tests.probes.Faulty": r"Add \+env\.kwargs\.fault",
    "env.factory=collections.OrderedDict": "must give a Gymnasium env",
    "env=cartpole +env.kwargs.speed=3": r"does not fit env\.kwargs.*speed",
    "env=cartpole env.id=CartPole-v1 env.factory=tests.probes.Counter": "Keep one",
    "env=pong env.id=Pung-v5": r"envpool has no env Pung-v5\. Did you mean Pong-v5\?",
    "env=pong +env.kwargs.reward_clip=true": r"Set env\.clip_reward in place of",
    "env=pong +env.kwargs.stak_num=2": r"Did you mean stack_num\?",
    "env=pong loop=tests.probes.asyncrl.Loop": r"must be an asyncrl\.VectorLoop",
    "env=cartpole loop=asyncrl.VectorLoop": "needs a vector env",
    "env=cartpole env.backend=envpool env.frame_stack=2": "cannot be applied to a vector env",
    "env=cartpole env.size=5": r"write env\.kwargs\.size",
    "env=cartpole algo.learning_rate=1": r"Did you mean algo\.lr\?",
    "env=pong env.resize=[8]": r"must be \[height,width\]",
    "env=cartpole env.resize=[8,8]": "needs images",
    "env=cartpole env.wrappers=[gymnasium.wrappers.TimeLimit]": "needs max_episode_steps",
    "env=cheetah_run env.id=cheeta-run": r"Did you mean cheetah-run\?",
    "env.id=CartPole-v1 eval.video=true": r"Also set eval\.every",
    "env=./e.py:C": r"for a class, env=module\.Class",
    "env=cartpole run.name=${nothing}": "nothing",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input_is_refused_with_its_cause_and_a_fix(line):
    with pytest.raises(ConfigError, match=BAD[line]):
        make_plan(compose(line))


def test_a_module_that_fails_to_import_is_reported_with_the_line(tmp_path, monkeypatch):
    (tmp_path / "half_done.py").write_text("\nimport not_installed\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"No module named 'not_installed'.*half_done.py, line 2"):
        make_plan(compose("env.factory=half_done.Env"))


def test_overrides_beat_files_which_beat_presets_which_beat_defaults(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /env: cartpole\n"
        "algo: {lr: 1e-5, epochs: 3}\nrun: {name: 'lag-${algo.max_lag}-seed-${seed}'}\n"
    )
    preset, default = settings("env=cartpole")["algo"], settings("env.id=CartPole-v1")["algo"]
    result = settings("algo.epochs=7 +experiment=mine seed=2", tmp_path)
    assert preset != default
    assert result["algo"] == preset | {"lr": 1e-5, "epochs": 7}
    assert (result["env"]["id"], result["run"]["name"]) == ("CartPole-v1", "lag-1-seed-2")


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [asyncrl, _self_, {override env: pendulum}]\nseed: 3",
        "defaults: [{env: pendulum}, _self_]\nseed: 3",
        "algo: ppo\nenv: pendulum\nseed: 3",
        "env: pendulum\nseed: 3\nactors.processes: 1",
        "\ufeffalgo: ppo\r\nenv: pendulum\r\nseed: 3\r\n",
    ],
)
def test_a_primary_config_of_the_users_can_choose_a_preset(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    assert settings("", tmp_path, "mine") == settings("env=pendulum seed=3")
    assert settings("env=acrobot", tmp_path, "mine") == settings("env=acrobot seed=3")


def test_a_config_file_that_is_not_yaml_is_reported(tmp_path):
    (tmp_path / "mine.yaml").write_text("algo:\n\tlr: 1")
    with pytest.raises(ConfigError, match=r"mine\.yaml.*line 2"):
        compose("", tmp_path, "mine")


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [("experiment/a.yaml", "+experiment=a", "@package _global_"), ("env/a.yml", "env=a", "Rename")],
)
def test_a_config_file_that_hydra_would_misplace_is_explained(tmp_path, file, line, message):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("seed: 1")
    with pytest.raises(ConfigError, match=message):
        compose(line, tmp_path)


@pytest.mark.parametrize(("typed", "meant"), [("objectve", "objective"), ("model", "Model")])
def test_a_misspelt_override_is_pointed_out(typed, meant):
    with pytest.warns(UserWarning, match=f"{typed} overrides nothing. Did you mean {meant}"):
        config.parse({"algo": {"_target_": type("Mine", (PPO,), {typed: print})}})


def test_a_subclass_gets_its_parents_preset_and_a_factory_replaces_the_presets_id():
    result = settings("env=cartpole algo=tests.probes.Recorder env.factory=tests.probes.Counter")
    assert result["algo"] == settings("env=cartpole")["algo"] | {
        "_target_": result["algo"]["_target_"]
    }
    assert result["env"]["id"] is None


def test_a_sweep_is_every_combination():
    trials = overrides.parse(["seed=range(2)", "model.hidden=[8],[8,8]", "env=cartpole"], True)
    assert [[o.value for o in trial[:2]] for trial in trials] == [
        [0, [8]],
        [0, [8, 8]],
        [1, [8]],
        [1, [8, 8]],
    ]


def test_removing_a_setting_gives_the_default_even_over_a_preset():
    assert settings("env=cartpole")["algo"]["lr"] != PPO.Config().lr
    assert settings("env=cartpole ~algo.lr")["algo"]["lr"] == PPO.Config().lr
    with pytest.warns(UserWarning, match=r"removes nothing. Did you mean algo\.gamma"):
        compose("env=cartpole ~algo.gama")


def test_an_empty_group_in_a_file_changes_nothing(tmp_path):
    (tmp_path / "mine.yaml").write_text("algo:\nenv: cartpole")
    assert settings("", tmp_path, "mine") == settings("env=cartpole")


def test_the_keys_of_a_services_dict_argument_stay_whole():
    values = {"services": {"a": {"_target_": "m.A", "table": {"x.y": 1, 2: 3}, "none": {}}}}
    assert overrides.apply({}, overrides.from_values(values)) == values
