"""What `launcher=slurm` does before it needs a cluster."""

import sys

import pytest

import asyncrl
from asyncrl import ConfigError
from asyncrl.cluster import submission
from asyncrl.compute import devices
from asyncrl.planning.planner import make_plan
from asyncrl.runs import snapshot
from asyncrl.training.session import Session
from tests.conftest import ROOT
from tests.probes import Counter


@pytest.mark.parametrize(
    ("script", "lines"),
    [
        (
            "run",
            ["--nodes=2", "--gpus-per-node=1", "--mem=32768MB", "--signal=USR2@120", "--requeue"],
        ),
        ("split", ["--partition=gpu", "--partition=cpu", "--cpus-per-task=16"]),
        ("sweep", ["--array=0-9%4"]),
    ],
)
@pytest.mark.slow
def test_a_dry_run_prints_the_batch_script_and_makes_nothing(shell, tmp_path, script, lines):
    shell.env["HOME"] = str(tmp_path)
    words = "slurm.dry_run=true", "slurm.setup=['module load cuda']", "+slurm.options.comment='a b'"
    output = shell(ROOT / f"scripts/submit_{script}.sh", *words).stdout
    assert all(f"#SBATCH {line}\n" in output for line in [*lines, "--comment='a b'"])
    assert "\nmodule load cuda\n" in output and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs sbatch"),
        ({"env": lambda: Counter()}, "could not import it. Move it to a module"),
        ({"slurm": {"partition": "a\nrm x"}}, "has a line break"),
        ({"device": "cuda", "learners": {"count": 2}, "slurm": {"gpus": 1}}, "slurm.gpus=2"),
        ({"launcher": "local", "slurm": {"dry_run": True}}, "needs launcher=slurm"),
        ({"launcher": "local", "network": {"listen": True, "interface": "ib9"}}, "one of: lo"),
    ],
)
def test_what_cannot_be_submitted_is_refused(tmp_path, monkeypatch, settings, message):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ConfigError, match=message):
        usual = {"env": Counter, "launcher": "slurm", "run": {"dir": tmp_path / "run"}}
        asyncrl.train("ppo", **usual | settings)
    assert not list(tmp_path.iterdir())


def test_a_snapshot_copies_code_links_large_data_and_skips_runs(tmp_path, monkeypatch):
    files = {"env.py": 9, "pkg/maze.txt": 9, "big.npy": 2e6, ".env": 9, "old/summary.json": 9}
    for name, size in files.items():
        (path := tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(int(size)))
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    snapshot.save_code(snapshot.find_code(), tmp_path / "code")
    copied = {x.name: x.is_symlink() for x in (tmp_path / "code").rglob("*") if x.is_file()}
    assert copied == {"env.py": False, "maze.txt": False, "big.npy": True}


def test_a_job_goes_on_from_the_chosen_checkpoint_and_an_ended_run_needs_none(train, capsys):
    run = train(env=Counter, eval={"every": 32}, checkpoint={"keep": 1})
    worse = {"env": {"kwargs": {"length": 2}}, "stop": {"steps": 256}}
    asyncrl.resume(run, quiet=True, **worse)
    assert asyncrl.resume(run, launcher="slurm").summary["status"] == "finished"
    assert "has already met stop.steps" in capsys.readouterr().out
    best = Session.resumed(run, [], "best")
    (run.dir / "code").mkdir()
    submission._prepare(best, [])
    steps = Session.resumed(run, [], "last").saved["progress"]["env_steps"]
    assert steps == best.saved["progress"]["env_steps"] < 256


def test_a_job_asks_for_a_cpu_for_each_model_server(capsys):
    sizes = {"actors": {"processes": 4}, "model_servers": 2, "slurm": {"dry_run": True}}
    asyncrl.train("ppo", env=Counter, launcher="slurm", **sizes)
    assert "--cpus-per-task=7\n" in capsys.readouterr().out


LOGGING = """
import logging, os, asyncrl
logging.basicConfig(filename="own.log", filemode="w", format="%(message)s")
logging.warning("before")
asyncrl.train("ppo", env="cartpole", launcher="slurm", slurm={"dry_run": True})
logging.warning("after")
assert "SUBMITIT_LOG_LEVEL" not in os.environ
"""


def test_a_script_keeps_its_own_log_after_it_has_made_a_job(shell, tmp_path):
    shell(sys.executable, "-c", LOGGING)
    assert (tmp_path / "own.log").read_text() == "before\nafter\n"


@pytest.mark.parametrize(
    "asked",
    [{"gpus": 2}, *({"options": x} for x in [{"gres": "nvme:9,gpu:a100:2"}, {"gpus_per_task": 2}])],
)
def test_a_small_model_uses_the_gpus_that_its_job_asks_for_in_any_way(asked, monkeypatch, capsys):
    values = {"env": {"id": "Pendulum-v1"}, "launcher": "slurm", "learners": {"count": 2}}
    asyncrl.train("sac", **values, device="cuda", slurm=asked | {"dry_run": True})
    assert "#SBATCH" in capsys.readouterr().out
    monkeypatch.setattr(devices, "count_of", lambda kind: 2)
    values |= {"algo": {"_target_": "asyncrl.SAC"}, "slurm": asked}
    assert make_plan(values, in_job=True).device == "cuda"
