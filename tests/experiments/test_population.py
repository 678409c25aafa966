import pytest
import torch

import asyncrl
from asyncrl.cli.sweep_display import SweepDisplay
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError
from asyncrl.experiments.population import PopulationOptions, train_population
from asyncrl.experiments.search import Search
from asyncrl.runs import checkpoints
from tests.sweeping import ENV, SMALL, have_gone, kill, saved_steps, trials

WORDS = [*SMALL, "launcher=inline", "stop.steps=384", "checkpoint.keep=99"]
PAY = "+env.kwargs.pay=interval(0.01,0.49)"


def evolve_here(root, *words, size=2, generations=2):
    search = Search("pbt", Composer(), [f"run.dir={root}", *words])
    train_population(search, PopulationOptions(size, generations, jobs=1), SweepDisplay())


def test_copies_of_the_best_replace_the_worst_and_name_their_parents(shell, tmp_path):
    root = tmp_path / "pbt"
    evolve_here(root, *WORDS, PAY, "algo.lr_schedule=linear", size=3, generations=3)
    members = trials(root)
    assert [x.get("born", 0) for x in members] == [0, 0, 0, 128, 256]
    founders = sorted(members[:3], key=lambda x: x["score"])
    assert founders[0]["verdict"] == "replaced" and members[3]["parent"] == founders[-1]["dir"]
    runs = [asyncrl.Run(root / x["dir"]) for x in members]
    assert sorted(run.summary["env_steps"] for run in runs) == [128, 256, 384, 384, 384]
    assert len({run.id for run in runs}) == len({run.config["seed"] for run in runs}) == 5

    child, parent = runs[3], runs[int(members[3]["parent"])]
    assert child.config["env"]["kwargs"]["pay"] == members[3]["settings"]["env.kwargs.pay"]
    assert child.metrics[:4] == parent.metrics[:4]
    (used,) = child.record.inputs
    saved = [checkpoints.read(run.dir / used.file)["learner"] for run in (child, parent)]
    torch.testing.assert_close(saved[0]["modules"], saved[1]["modules"])
    shown = shell("asyncrl", "runs", "show", child.dir).stdout
    assert f"parent: {parent.id}" in shown and "step-000000128.pt" in shown

    survivor = next(run for run in runs if run.summary["env_steps"] == 384)
    rates = [row["learner/lr"] for row in survivor.metrics]
    assert rates == pytest.approx([1e-3 * (1 - steps / 384) for steps in range(0, 384, 32)])


@pytest.mark.slow
def test_a_killed_population_goes_on_with_the_members_that_it_had(shell, tmp_path):
    root = tmp_path / "pbt"
    (tmp_path / "slow-poor").touch()
    words = *WORDS, PAY, "checkpoint.seconds=0", "--population=3", "--generations=3", "--jobs=1"
    process = shell.start("asyncrl", "pbt", *words, "+env.kwargs.pay=0.2", "run.dir=pbt")
    shell.wait_until(lambda: saved_steps(root / "3") > 128, 200)
    children = kill(process, whole_tree=True)
    shell.wait_until(lambda: have_gone(children), 30)
    before = [(x["settings"], x.get("parent")) for x in trials(root)]
    (tmp_path / "slow-poor").unlink()
    assert "3 finished" in shell("asyncrl", "resume", "pbt").stdout
    assert [(x["settings"], x.get("parent")) for x in trials(root)][:-1] == before[:4]
    for run in (asyncrl.Run(root / x["dir"]) for x in trials(root)):
        assert run.summary["updates"] * 32 == run.summary["env_steps"]


@pytest.mark.slow
def test_a_failed_member_is_replaced_by_a_copy_that_has_its_parents_replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "algo=dqn", ENV, "launcher=inline", "actors.loops=2", "algo.learning_starts=64"
    words += "stop.steps=256", "faults.restarts=0", "algo.lr=1e30", "algo.lr=interval(1e-4,1e-3)"
    evolve_here("pbt", *words)
    failed, _, copy = trials("pbt")
    assert failed["error"] and copy["parent"] == "1"
    assert "replay buffer starts from" in (tmp_path / "pbt/2/logs/train.log").read_text()
    assert asyncrl.Run("pbt/2").summary["env_steps"] == 256


@pytest.mark.parametrize(
    ("word", "message"),
    [("model.hidden=[4],[8]", "keeps its parent's model"), ("stop.seconds=5", "stop.seconds=null")],
)
def test_a_population_that_cannot_work_is_refused_before_it_starts(tmp_path, word, message):
    with pytest.raises(ConfigError, match=message):
        evolve_here(tmp_path / "pbt", *WORDS, word)
    assert not list(tmp_path.iterdir())
