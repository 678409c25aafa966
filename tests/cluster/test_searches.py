"""Searches, and Hydra's submitit launcher, on the real cluster of scripts/local_slurm."""

import os
import subprocess

import pytest

import asyncrl
from tests.sweeping import SMALL, kill, saved_steps, summary, trials

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


@pytest.fixture
def cluster(shell):
    assert "slurm-" in os.environ.get("SLURM_CONF", ""), "Run these with make test-cluster."
    yield shell
    subprocess.run(["scancel", "--me"], check=True)
    shell.wait_until(lambda: not shell("squeue", "--noheader").stdout)


def test_a_killed_search_takes_over_the_jobs_that_it_had_submitted(cluster, tmp_path):
    root = tmp_path / "tune"
    (tmp_path / "slow-a").touch()
    words = *SMALL, "+env.kwargs.name=a", "+env.kwargs.pay=interval(1,2)", "stop.steps=4096"
    words += "launcher=slurm", "run.dir=tune", "--trials=2", "--top=1", "--seeds=1"
    process = cluster.start("asyncrl", "tune", *words)
    cluster.wait_until(lambda: summary(root / "0")["env_steps"], 300)
    kill(process, whole_tree=False)
    job = (root / "0/jobs.json").read_text()
    process = cluster.start("asyncrl", "resume", "tune")
    while "as SLURM jobs" not in process.stdout.readline():
        assert process.poll() is None
    (tmp_path / "slow-a").unlink()
    assert "Trial 1 is the best" in process.communicate()[0]
    assert (root / "0/jobs.json").read_text() == job
    assert [summary(root / x["dir"])["status"] for x in trials(root)] == ["finished"] * 3


def test_a_population_trains_as_an_array_for_each_generation(cluster, tmp_path):
    words = *SMALL, "+env.kwargs.pay=interval(1,2)", "stop.steps=128", "launcher=slurm"
    cluster("asyncrl", "pbt", *words, "run.dir=pbt", "--population=2", "--generations=2")
    copy, parent = asyncrl.Run(tmp_path / "pbt/2"), asyncrl.Run(tmp_path / "pbt/1")
    assert copy.record.input("parent").id == parent.id
    assert copy.summary["env_steps"] == parent.summary["env_steps"] == 128


def test_a_trial_of_the_submitit_launcher_saves_on_a_warning_and_goes_on(cluster, tmp_path):
    folder = tmp_path / "out/0"
    (tmp_path / "slow-a").touch()
    words = *SMALL, "+env.kwargs.name=a", "stop.steps=4096", "hydra/launcher=submitit_slurm"
    process = cluster.start("asyncrl", "train", "-m", *words, "run.dir=out")
    cluster.wait_until(lambda: summary(folder)["env_steps"], 300)
    cluster("scancel", "--me", "--signal=USR2")
    cluster.wait_until(lambda: summary(folder)["status"] == "interrupted")
    saved = saved_steps(folder)
    (tmp_path / "slow-a").unlink()
    assert process.communicate()[0].endswith("\n1 finished.\n")
    run = asyncrl.Run(folder)
    assert 0 < saved < 4096 and len(run.record.starts) == 2
    assert [row["env_steps"] for row in run.metrics] == list(range(32, 4097, 32))
