import sys

import pytest
import torch
import yaml

import asyncrl
from asyncrl.config.overrides import merge
from tests import sharing

TRAP = {"modules/trap.py": "open('sprung', 'w').close()"}


@pytest.fixture
def hostile(train, tmp_path, monkeypatch):
    """Pulls a run whose publisher has changed its config, or added files."""
    monkeypatch.chdir(tmp_path)
    run = train(env="cartpole")

    def pull(changes, files=None):
        config = merge(run.config, changes)
        (run.dir / "config.yaml").write_text(yaml.safe_dump(config))
        sharing.write(run.dir, files or {})
        return asyncrl.pull(asyncrl.publish(run, "runs.yaml"), "runs.yaml", "pulled")

    return pull


@pytest.mark.parametrize(
    ("changes", "files", "named"),
    [
        ({"loop": {"_target_": "trap.Loop"}}, TRAP, "loop._target_=trap.Loop"),
        ({"loop": "trap.Loop"}, {}, "loop=trap.Loop"),
        ({"algo": {"_target_": "asyncrl.launch.slurm.subprocess.run"}}, {}, "subprocess.run"),
        ({"env": {"id": None, "factory": "os.mkdir"}}, {}, "env.factory=os.mkdir"),
        ({"env": {"id": "trap:Env-v0"}}, {}, "env.id=trap:Env-v0"),
        ({"env": {"wrappers": ["trap.Wrapper"]}}, {}, "env.wrappers.0=trap.Wrapper"),
        ({"env": {"kwargs": {"xml_file": "/etc/passwd"}}}, {}, "env.kwargs.xml_file"),
        ({"model": {"encoder": "trap.Net"}}, {}, "model.encoder=trap.Net"),
        ({"services": {"a": "trap.Remote"}}, {}, "services.a=trap.Remote"),
        ({"run": {"name": "${oc.env:HOME}"}}, {}, "oc.env:HOME"),
        ({}, {"modules/minari.py": TRAP["modules/trap.py"]}, "modules/minari.py"),
    ],
    ids=range(11),
)
def test_nothing_of_a_publishers_runs_without_trust(hostile, tmp_path, changes, files, named):
    pulled = hostile(changes, files)
    uses = asyncrl.evaluate, asyncrl.resume, asyncrl.rerun, asyncrl.load, asyncrl.make_env
    for use in (*uses, lambda run: asyncrl.record(run, "data-v0")):
        with pytest.raises(asyncrl.ConfigError, match="--trust") as refusal:
            use(pulled)
        assert named in str(refusal.value)
    with pytest.raises(asyncrl.ConfigError, match="is a pulled run"):
        asyncrl.train(config_dir=pulled.dir, config_name="config")
    assert not (tmp_path / "sprung").exists() and "trap" not in sys.modules


def test_a_class_named_only_in_a_checkpoint_needs_trust_too(hostile):
    pulled = hostile({})
    config = pulled.config
    del config["model"]["encoder"]
    (pulled.dir / "config.yaml").write_text(yaml.safe_dump(config))
    saved = torch.load(path := max(pulled.dir.glob("checkpoints/step*")))
    saved["config"]["model"]["encoder"] = "os.mkdir"
    torch.save(saved, path)
    with pytest.raises(asyncrl.ConfigError, match=r"model\.encoder=os\.mkdir"):
        asyncrl.load(pulled)


def test_a_pulled_run_does_not_choose_the_cluster_the_network_or_a_server(hostile):
    theirs = {"launcher": "slurm", "slurm": {"setup": ["touch sprung"]}, "transport": "moolib"}
    theirs |= {"network": {"listen": True}, "run": {"mlflow": "http://127.0.0.1:9"}}
    theirs["run"]["wandb"] = "not/a/project"
    id = (pulled := hostile(theirs)).id
    for run in (
        asyncrl.rerun(pulled, launcher="inline", quiet=True),
        asyncrl.resume(pulled, launcher="inline", quiet=True, stop={"steps": 256}),
    ):
        config = run.config
        assert (config["transport"], config["slurm"]["setup"], config["run"]["mlflow"]) == (
            "zeromq",
            [],
            None,
        )
        assert not config["network"]["listen"] and not config["run"]["wandb"] and run.id != id


def test_a_users_env_and_loop_work_for_a_colleague_who_trusts_them(maze, shell, tmp_path):
    id = asyncrl.publish(maze(), tmp_path / "runs.yaml")
    shell.env["ASYNCRL_HOME"] = str(tmp_path / "colleague")
    shell("asyncrl", "pull", id, "--from", "runs.yaml", "--into", "theirs")
    assert "env.factory=maze.Maze" in shell("asyncrl", "eval", "theirs", code=2).stderr
    (tmp_path / "maze.py").write_text("raise ImportError('the colleague has one too')")
    assert "Mean return 6 " in shell("asyncrl", "eval", "theirs", "--trust").stdout
    output = shell("asyncrl", "rerun", "theirs", "--trust").stdout
    assert "launcher=local" in output and "Score: 6 then, 6 now" in output
