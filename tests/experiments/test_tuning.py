import random
import re

import pytest

import asyncrl
from asyncrl.cli.sweep_display import SweepDisplay
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override
from asyncrl.config.schema import parse
from asyncrl.errors import ConfigError
from asyncrl.experiments.search import Search
from asyncrl.experiments.space import default_words, parse_space
from asyncrl.experiments.study import Study
from asyncrl.experiments.tuning import TuneOptions, tune
from tests.conftest import ROOT
from tests.sweeping import SMALL, have_gone, kill, saved_steps, summary, trials

WORDS = [*SMALL, "launcher=inline", "stop.steps=256", "checkpoint.seconds=0"]
PAY = "+env.kwargs.pay=interval(0,1)"


def tune_here(root, *words, count=2, seeds=0, **options):
    search = Search("tune", Composer(), [*WORDS, f"run.dir={root}", *words], **options)
    tune(search, TuneOptions(count, seeds, top=1, prune=True, jobs=1), SweepDisplay())


@pytest.mark.slow
def test_a_killed_search_goes_on_prunes_poor_trials_and_writes_the_best(shell, tmp_path):
    root = tmp_path / "tune"
    (tmp_path / "slow-poor").touch()
    words = *WORDS, "+env.kwargs.pay=0.4", PAY, "run.dir=tune", "--trials=10", "--seeds=2"
    process = shell.start("asyncrl", "tune", *words, "--top=1", "--jobs=1")
    shell.wait_until(lambda: saved_steps(root / "0"), 200)
    children = kill(process, whole_tree=False)
    shell.wait_until(lambda: have_gone(children), 30)
    assert summary(root / "0")["status"] == "interrupted"

    output = shell("asyncrl", "resume", "tune").stdout
    *searched, first, second = trials(root)
    assert [x["dir"] for x in searched] == list(map(str, range(10)))
    assert len(asyncrl.Run(root / "0").record.starts) == 2
    pays = {x["dir"]: x["settings"]["env.kwargs.pay"] for x in searched[1:]}
    pruned = [x["dir"] for x in searched if x.get("verdict")]
    assert min(summary(root / x)["env_steps"] for x in pruned) < 256
    best = max(pays, key=pays.get)
    assert f"Trial {best} is the best" in output and "in trial 0, had 0.4." in output
    reruns = [asyncrl.Run(root / x["dir"]) for x in (first, second)]
    assert [run.config["seed"] for run in reruns] == [1, 2]
    run = asyncrl.train(config_name=str(root / "best.yaml"), run={"dir": tmp_path / "again"})
    assert run.summary["weights_digest"] == summary(root / best)["weights_digest"]
    assert run.summary["return_mean"] == pytest.approx(pays[best])


@pytest.mark.slow
def test_a_search_survives_failed_trials_and_goes_on_with_more_but_not_other_ones(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "break-a").touch()
    words = "+env.kwargs.name=a", "+env.kwargs.name=b,c", PAY
    with pytest.raises(ConfigError, match="Did you mean return_mean"):
        tune_here("tune", *words, metric="retrun_mean")
    tune_here("tune", *words, count=3, lowest=True)
    before = trials("tune")
    assert "the simulator is down" in before[0]["error"]
    lowest = min(before[1:], key=lambda x: x["score"])
    assert f"# Trial {lowest['dir']} " in (tmp_path / "tune/best.yaml").read_text()
    with pytest.raises(ConfigError, match=r"was started with algo\.lr=0\.001"):
        tune_here("tune", *words, "algo.lr=0.5")
    with pytest.raises(ConfigError, match="was started with the space"):
        tune_here("tune", *words[:2], "+env.kwargs.pay=1,2")
    assert trials("tune") == before


@pytest.mark.long
def test_tuning_from_poor_settings_finds_ones_that_solve_cartpole(shell, tmp_path):
    poor = "env=cartpole", "algo.lr=1e-5", "algo.gamma=0.8", "stop.steps=50_000", "stop.window=20"
    shell("asyncrl", "tune", *poor, "--trials=16", "run.dir=tune")
    assert summary(tmp_path / "tune/0")["return_mean"] < 50
    shell("asyncrl", "train", "--config-name", "tune/best.yaml", "seed=9", "run.dir=run")
    assert asyncrl.evaluate(tmp_path / "run")["return_mean"] >= 475


@pytest.mark.parametrize("name", sorted(x.stem for x in (ROOT / "configs/algo").glob("*.yaml")))
def test_every_value_in_the_default_space_of_an_algorithm_is_valid(name):
    composer, chosen = Composer(), [Override("algo", name), Override("env", "pendulum")]
    algorithm = parse(composer.compose(chosen))[0]
    assert composer.find(f"search/{algorithm.__name__.lower()}.yaml")
    for key, values in parse_space(default_words(composer, algorithm, [])).items():
        for value in values.examples():
            config = parse(composer.compose([*chosen, Override(key, value)]))[1]
            assert getattr(config.algo, key.removeprefix("algo.")) == value


def test_a_space_comes_from_the_nearest_class_that_has_one(tmp_path):
    class Mine(asyncrl.PPO): ...

    class New(asyncrl.OnPolicyLearner): ...

    def keys(composer, algorithm, *held):
        return list(map(overrides.key_of, default_words(composer, algorithm, held)))

    assert keys(Composer(), Mine) == keys(Composer(), asyncrl.PPO)
    assert keys(Composer(), New) == ["algo.lr", "algo.gamma"]
    assert keys(Composer(), New, "algo.gamma") == ["algo.lr"]
    (tmp_path / "search").mkdir()
    (tmp_path / "search/mine.yaml").write_text("algo.epochs: range(1,4)\n")
    assert keys(Composer(tmp_path), Mine) == ["algo.epochs"]
    (tmp_path / "search/mine.yaml").write_text("algo.epochs: [1, 2]\n")
    with pytest.raises(ConfigError, match=r"gives algo\.epochs no range"):
        keys(Composer(tmp_path), Mine)


def test_draws_and_perturbations_stay_in_the_space():
    words = "a=tag(log,interval(1e-4,0.01234))", "b=int(interval(1,3))", "c=[8],[8,8]"
    space, rng = parse_space(words), random.Random(0)
    study, drawn = Study(space, 0, 0), []
    for number in range(15):
        drawn.append(settings := study.ask(str(number)))
        study.tell(str(number), settings["a"], pruned=False)
        drawn.append({key: x.perturb(settings[key], rng) for key, x in space.items()})
        drawn.append({key: x.sample(rng) for key, x in space.items()})
    assert all(1e-4 <= x["a"] <= 0.01234 for x in drawn)
    assert {repr(x["b"]) for x in drawn} == {"1", "2", "3"}
    assert {repr(x["c"]) for x in drawn} == {"[8]", "[8, 8]"}


def test_a_study_that_is_built_again_learns_from_its_earlier_trials():
    space = parse_space(["x=interval(0,1)", "y=a,b"])
    study = Study(space, 0, 40)
    for number in range(40):
        study.add(name := str(number), {"x": (x := number / 40), "y": "ab"[x > 0.8]})
        study.report(name, 1, x)
        study.tell(name, x, pruned=False)
    drawn = [study.ask(f"new-{number}") for number in range(10)]
    assert sorted(x["x"] for x in drawn)[3] > 0.7
    assert study.report("new-0", 1, 0.4) and not study.report("new-1", 1, 0.6)


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["algo.gama=interval(0,1)"], {}, "Did you mean algo.gamma?"),
        (["algo.gamma=interval(0,2)"], {}, "out of range"),
        (["algo.epochs=interval(1.5,3)"], {}, "not a whole number"),
        (["algo.lr=interval(1,0)"], {}, "the lower one first"),
        (["algo.lr=tag(log,interval(0,1))"], {}, "must start above 0"),
        (["algo.lr=interval(0,"], {}, "cannot be read"),
        (["algo.epochs=range(3,3)"], {}, "has no values"),
        (["seed=0,1"], {}, "seed must be the same for every trial"),
        (["stop.steps=null", "stop.score=1"], {}, "Also set stop.steps"),
        ([], {"held": ["algo.gama"]}, "Did you mean algo.gamma?"),
        ([], {"metric": "eval/return_mean"}, "Set eval.every"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_starts(tmp_path, words, options, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        tune_here(tmp_path / "tune", *words, **options)
    assert not list(tmp_path.iterdir())
