"""A copy of a run undoes nothing that its owner has published since."""

import pytest

import asyncrl
from asyncrl.registry.transfer import open_store
from asyncrl.runs.record import Input
from tests.sharing import Made


@pytest.fixture
def colleague(tmp_path, monkeypatch):
    """Calls a function as another user, who has none of the owner's runs."""

    def call(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setenv("ASYNCRL_HOME", str(tmp_path / "colleague"))
            return function(*args, **kwargs)

    return call


@pytest.mark.parametrize("adds_a_file", [False, True])
def test_a_pulled_copy_keeps_the_owners_newer_notes_and_files(
    train, place, colleague, tmp_path, adds_a_file
):
    id = asyncrl.publish(run := train(env="cartpole"), place, notes="Looks good.")
    pulled = colleague(asyncrl.pull, id, place, tmp_path / "pulled")
    colleague(asyncrl.evaluate, pulled, 1)
    (evaluation,) = colleague(lambda: pulled.evaluations)
    if adds_a_file:
        (run.dir / "errata.txt").write_text("The reward was wrong.")
    asyncrl.publish(run, place, notes="Do not use.")
    owners = open_store(place).get(id)
    for each in (evaluation, pulled):
        colleague(asyncrl.publish, each, place)
        assert open_store(place).get(id) == owners and owners.notes == "Do not use."
    assert open_store(place).get(evaluation.id)
    colleague(asyncrl.publish, pulled, tmp_path / "own.yaml")
    assert open_store(tmp_path / "own.yaml").get(id).notes == "Looks good."
    if adds_a_file:
        with pytest.raises(asyncrl.ConfigError, match=r"new errata\.txt .* Pull it again"):
            colleague(asyncrl.publish, pulled, place, notes="Looks good.")
        pulled = colleague(asyncrl.pull, id, place, tmp_path / "again")
    colleague(asyncrl.publish, pulled, place, notes="Looks good.")
    assert open_store(place).get(id).notes == "Looks good.", "Notes that are given always count."


def test_between_registries_the_newer_notes_win(tmp_path):
    first, second, made = tmp_path / "a.yaml", tmp_path / "b.yaml", Made()
    open_store(first, create=True).add([run := made.run(1)], made)
    asyncrl.publish(run.id, first, source=first, notes="old")
    asyncrl.publish(run.id, second, source=first)
    asyncrl.publish(run.id, first, source=first, notes="new")
    with pytest.warns(UserWarning, match=f"keeps its own notes on {run.id}"):
        asyncrl.publish(run.id, first, source=second)
    asyncrl.publish(run.id, second, source=first)
    assert [open_store(x).get(run.id).notes for x in (first, second)] == ["new", "new"]


def test_an_evaluation_that_does_not_go_with_its_run_is_named(tmp_path):
    first, made = tmp_path / "a.yaml", Made()
    run, opponent = made.run(1), made.run(2)
    used = [Input(run.id, "evaluated"), Input(opponent.id, "policies.other.init_from")]
    match = made.run(3, kind="evaluation", inputs=used)
    open_store(first, create=True).add([run, opponent, match], made)
    with pytest.warns(UserWarning, match=f"not sent.*{match.id}"):
        asyncrl.publish(run.id, tmp_path / "b.yaml", source=first)


def test_a_second_registry_beside_a_registry_is_refused(tmp_path):
    open_store(first := tmp_path / "a.yaml", create=True).add([(made := Made()).run(1)], made)
    with pytest.raises(asyncrl.ConfigError, match="is itself a registry"):
        asyncrl.list_agents(first, registry=tmp_path / "b.yaml")
