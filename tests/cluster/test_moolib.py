"""Training over real moolib: `make test-moolib`, which has a network of its own."""

import pytest

import asyncrl

pytestmark = [pytest.mark.moolib, pytest.mark.timeout(900), pytest.mark.usefixtures("isolated")]


def test_ppo_solves_cartpole_through_a_model_server(shell, tmp_path):
    words = "train env=cartpole transport=moolib inference=server run.dir=run"
    assert "no authentication" in shell("asyncrl", *words.split()).stdout
    assert asyncrl.evaluate(tmp_path / "run", 20)["return_mean"] >= 475


def test_dqn_learns_through_a_replay_server_as_a_job_on_two_nodes(shell, tmp_path):
    words = "train algo=dqn env=cartpole transport=moolib replay.server=true stop.steps=15_000"
    words += " actors.processes=2 launcher=slurm slurm.nodes=2 run.dir=run"
    shell.env["PYTHONPATH"] = ""
    shell("asyncrl", *words.split())
    assert "run: finished" in shell("asyncrl", "logs", "run", "--follow").stdout
    run = asyncrl.Run(tmp_path / "run")
    assert not run.summary["restarts"] and asyncrl.evaluate(run)["return_mean"] > 100
