"""`asyncrl rerun` fails if weights that should match do not."""

import os

import pytest

import asyncrl
from asyncrl.cli import main
from asyncrl.errors import PartFailed
from tests.probes import Counter


class Unseeded(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, int.from_bytes(os.urandom(2)) / 2**16, *rest


def rerun(run, words=""):
    main._run(["rerun", str(run.dir), "launcher=inline", f"run.dir={run.dir}-2", *words.split()])


@pytest.mark.parametrize("words", ["", "actors.processes=2 actors.loops=2", "seed=0"])
def test_weights_that_should_match_and_do_not_are_a_failure(train, words):
    with pytest.raises(PartFailed, match="should have the weights of"):
        rerun(train(env=Unseeded), words)


def test_python_gets_the_run_and_a_warning(train, tmp_path):
    with pytest.warns(UserWarning, match="should have the weights of"):
        again = asyncrl.rerun(train(env=Unseeded), quiet=True, run={"dir": tmp_path / "again"})
    assert again.summary["status"] == "finished"


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ({}, "seed=1", "The re-run has another seed."),
        ({}, "actors.loops=2", "The re-run has another actors.loops."),
        ({"repeatable": False}, "", "One of them was not repeatable."),
    ],
)
def test_a_difference_with_a_known_cause_is_no_failure(train, capsys, settings, words, said):
    rerun(train(env=Unseeded, **settings), words)
    assert said in capsys.readouterr().out
