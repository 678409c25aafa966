"""What the site takes for seeds of one experiment, and how it labels their scores."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import asyncrl
from asyncrl.runs import record as records
from asyncrl.runs.record import Record
from tests import website
from tests.website import cells, ticks


def board(site, env):
    return [x["id"] for x in site.get("/api/v1/leaderboard", params={"env": env}).json()]


def test_runs_are_grouped_by_their_parents_weights_and_not_by_its_path(train, site, url, tmp_path):
    parent = train(env="cartpole", run={"dir": (path := tmp_path / "parent")})
    first, id = train(env="cartpole", init_from=path, seed=1), parent.id
    asyncrl.publish(first, url)
    second = train(env="cartpole", init_from=shutil.move(path, tmp_path / "moved"), seed=2)
    train(env="cartpole", seed=9, run={"dir": path})
    other = train(env="cartpole", init_from=path, seed=3)
    for run in (second, other):
        asyncrl.publish(run, url)
    (group,) = ticks(site, "group", q=f"init_from={id}", view="groups")
    page = site.get("/compare", params={"group": group}).text
    assert (first.id in page, second.id in page, other.id in page) == (True, True, False)
    assert len(ticks(site, "run", q=f"init_from={path}")) == 2


def test_a_stochastic_evaluation_is_labelled_and_replaces_no_row(train, site, url):
    asyncrl.evaluate(run := train(env="cartpole"), 2, deterministic=False)
    asyncrl.publish(run, url)
    assert board(site, "CartPole-v1") == [run.id]
    for deterministic in (True, False):
        asyncrl.evaluate(run, 2, deterministic=deterministic)
    asyncrl.publish(run, url)
    assert board(site, "CartPole-v1") == [run.evaluations[1].id]
    labels = [x.partition(" ")[2] for x in cells(site, "score", kind="evaluation")]
    sampled = "stochastic evaluation, 2 episodes"
    assert labels == [sampled, "evaluation, 2 episodes", sampled]


def test_a_stochastic_evaluation_stands_where_its_run_has_no_other_score(train, site, url):
    asyncrl.evaluate(run := train(env="Acrobot-v1"), 1, deterministic=False)
    asyncrl.publish(run, url)
    (score,) = cells(site, "score", "/leaderboard", env="Acrobot-v1")
    assert score.endswith(" stochastic evaluation, 1 episode")


@pytest.mark.parametrize("view", ["runs", "groups"])
def test_a_score_that_was_cut_off_says_so_and_tops_no_list(train, site, url, view):
    run = train(env="Acrobot-v1")
    for most in (500, 20):
        asyncrl.evaluate(run, 2, eval={"max_steps": most})
    asyncrl.publish(run, url)
    whole, cut = cells(site, "score", sort="highest", view=view, kind="evaluation")
    assert whole.endswith("evaluation, 2 episodes")
    assert cut == "-20 evaluation, 2 episodes, 2 cut off"
    assert "2 cut off" in site.get(f"/runs/{run.evaluations[1].id}").text


def test_an_evaluation_of_another_runs_weights_is_not_ranked(train, site, url, tmp_path):
    run, other = train(env="cartpole"), train(env="cartpole", seed=1)
    for each in (run, other):
        loose = shutil.copy(max(each.dir.glob("checkpoints/step-*.pt")), tmp_path / "loose.pt")
        asyncrl.evaluate(run, 1, checkpoint=str(loose))
    asyncrl.publish(run, url)
    assert board(site, "CartPole-v1") == [run.evaluations[0].id]


def test_evaluations_of_seeds_that_stopped_at_different_steps_are_one_group(train, site, url):
    stop = {"steps": 4096, "score": 1, "window": 5}
    runs = [train(env="cartpole", seed=seed, stop=stop) for seed in range(3)]
    assert len({x.summary["env_steps"] for x in runs}) > 1
    for run in runs:
        asyncrl.evaluate(run, 1)
        asyncrl.publish(run, url)
    asyncrl.publish(asyncrl.resume(runs[0], stop={"score": None, "steps": 512}, quiet=True), url)
    (group,) = ticks(site, "group", view="groups", kind="evaluation")
    assert "Comparison of 3 runs" in site.get("/compare", params={"group": group}).text


def test_a_shared_comparison_keeps_a_seed_that_is_resumed_and_says_so(train, site, url):
    runs = [train(env="cartpole", seed=seed) for seed in range(2)]
    for run in runs:
        asyncrl.publish(run, url)
    (group,) = ticks(site, "group", view="groups")
    for run in runs:
        asyncrl.publish(asyncrl.resume(run, stop={"steps": 256}, quiet=True), url)
        text = website.text_of(site.get("/compare", params={"group": group}).text)
        note = text.partition("once in a group that this link names")[2].partition(".")[0]
        assert "Comparison of 2 runs" in text and run.id in note
    assert group in ticks(site, "group", group=group), "It stays ticked, though all have left it."


def test_a_database_of_format_3_opens_whole_and_its_links_still_work(tmp_path):
    """It has a parent, a child, and of the child a plain, a stochastic and a cut-off evaluation."""
    with tarfile.open(Path(__file__).parents[2] / "fixtures/web-format-3.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    then = json.loads((tmp_path / "expected.json").read_text())
    with website.serving(tmp_path / "registry") as site:
        for id, record in then["records"].items():
            pulled = asyncrl.pull(id, str(site.base_url), tmp_path / id)
            assert records.read(pulled.dir, Record) == records.parse(record, "The fixture")
        for group, id in then["groups"].items():
            assert id in site.get("/compare", params={"group": group}).raise_for_status().text
        assert set(board(site, "CartPole-v1")) == {then["parent"], then["plain"]}
        assert len(ticks(site, "run", q="env=cartpole")) == len(then["records"]) == 5
        assert sum("1 cut off" in x for x in cells(site, "score")) == 1
