import json
import os

import pytest
import yaml
from omegaconf import OmegaConf

import asyncrl
from asyncrl import cpu
from asyncrl.cli.arguments import make_parser, with_cfg_value
from asyncrl.cli.commands import run_train
from asyncrl.errors import ConfigError
from tests.sweeping import SMALL, have_gone, kill, saved_steps, summary

QUICK = [*SMALL, "launcher=inline", "stop.steps=64"]


@pytest.fixture
def train_command(tmp_path, monkeypatch, capsys):
    """`asyncrl train` in this process, with `file` as the config to start from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("asyncrl.experiments.hydra_runner.set_plugin_defaults", lambda: None)

    def run(*words, file=None):
        if file:
            (tmp_path / "main.yaml").write_text(file)
            words = "--config-name", "main.yaml", *words
        parser = make_parser().get_default("choices")["train"]
        run_train(parser.parse_intermixed_args(with_cfg_value(words)))
        return capsys.readouterr().out

    return run


def test_cfg_prints_the_settings_or_hydras_own(train_command):
    plain = train_command("--cfg", "env=cartpole")
    assert plain == train_command("env=cartpole", "--cfg", "job", "--resolve")
    assert yaml.safe_load(plain)["env"]["id"] == "CartPole-v1"
    assert train_command("env=cartpole", "--cfg", "job", "-p", "algo.lr") == "0.002\n"
    words = "env=cartpole", "hydra/launcher=joblib", "hydra.launcher.n_jobs=3"
    own = yaml.safe_load(train_command("--cfg", "hydra", *words))
    assert list(own) == ["hydra"] and own["hydra"]["launcher"]["n_jobs"] == 3
    assert yaml.safe_load(train_command("--cfg", "all", *words)) == own | yaml.safe_load(plain)


def test_a_hydra_block_names_the_run_and_sets_its_environment(train_command, tmp_path):
    file = """
    hydra:
      run: {dir: "out/${hydra.job.name}-${seed}"}
      job: {name: mine, chdir: false, env_set: {PAY: "${seed}"}}
      output_subdir: null
    seed: 7
    """
    train_command(*QUICK, file=file)
    assert asyncrl.Run(tmp_path / "out/mine-7").summary["name"] == "mine"
    assert os.environ["PAY"] == "7"
    train_command(*QUICK, "run.dir=typed", file=file)
    assert summary("typed")["status"] == "finished"


def test_a_hydra_block_can_be_a_whole_sweep(train_command, tmp_path):
    file = """
    hydra:
      mode: MULTIRUN
      sweep: {dir: "out/${now:%S%f}", subdir: "${hydra.job.override_dirname}"}
      sweeper: {params: {algo.lr: "0.1,0.2", algo.gamma: "0.5,0.6"}}
    seed: ${hydra:job.num}
    """
    train_command(*QUICK, "algo.gamma=0.9", file=file)
    (root,) = (tmp_path / "out").iterdir()
    runs = [asyncrl.Run(path.parent) for path in sorted(root.glob("*/config.yaml"))]
    assert [(run.config["algo"]["lr"], run.config["seed"]) for run in runs] == [(0.1, 0), (0.2, 1)]
    assert "algo.gamma=0.9,algo.lr=0.1," in runs[0].dir.name


def test_the_groups_of_a_search_path_can_be_chosen(train_command, tmp_path):
    (tmp_path / "more/env").mkdir(parents=True)
    (tmp_path / "more/env/cart.yaml").write_text("id: CartPole-v1\n")
    file = f"hydra: {{searchpath: ['file://{tmp_path}/more']}}"
    assert "id: CartPole-v1" in train_command("env=cart", "--cfg", file=file)


@pytest.mark.parametrize(
    ("words", "file", "message"),
    [
        ("", "hydra: {help: {app_name: x}}", r"hydra\.help\.app_name cannot apply"),
        ("", "hydra: {jbo: {name: x}}", "jbo"),
        ("", "hydra: {job: {env_copy: [NOT_SET_ANYWHERE]}}", "NOT_SET_ANYWHERE"),
        ("hydra/launcher=joblib", None, "Add --multirun"),
        ("--jobs=2", None, "Add --multirun"),
        ("-m hydra/launcher=joblob", None, "hydra/launcher/joblob"),
        ("-m hydra/launcher=joblib --jobs=2", None, "n_jobs=N"),
        ("-m hydra/launcher=joblib seed=0,1 algo.gama=1", None, "Did you mean algo.gamma"),
        ("-m hydra/launcher=joblib seed=0,1 launcher=slurm", None, "submitit_slurm"),
        ("-m hydra/launcher=joblib seed=0,1 run.dir=s${seed}", None, "one run.dir"),
        ("-m seed=0,1 hydra.sweep.subdir=same run.dir=out", None, "several trials the folder"),
        ("-m algo.lr=interval(0,1)", None, "asyncrl tune"),
        ("--cfg job -p algo.gama", None, "Did you mean gamma"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(train_command, tmp_path, words, file, message):
    with pytest.raises(ConfigError, match=message):
        train_command(*QUICK, *words.split(), file=file)
    assert {x.name for x in tmp_path.iterdir()} <= {"main.yaml"}


def test_python_refuses_what_only_hydras_own_runner_can_do(tmp_path):
    (tmp_path / "main.yaml").write_text("hydra: {job: {chdir: true}}\nenv: cartpole")
    with pytest.raises(ConfigError, match=r"hydra\.job\.chdir applies only"):
        asyncrl.train(config_dir=tmp_path, config_name="main")


def test_train_takes_a_whole_config_and_more_settings(tmp_path):
    config = {"algo": {"rollout": 8, "batch_size": "${stop.steps}"}, "stop": {"steps": 128}}
    config |= {"env": "CartPole-v1", "launcher": "inline", "run": {"dir": "???"}, "model": None}
    with pytest.raises(ConfigError, match=r"run\.dir: Missing"):
        asyncrl.train(OmegaConf.create(config))
    config["run"]["dir"] = str(tmp_path / "first")
    first = asyncrl.train(OmegaConf.create(config), seed=3)
    assert (first.config["algo"]["batch_size"], first.config["seed"]) == (128, 3)
    second = asyncrl.train(first.config, run={"dir": tmp_path / "second"})
    assert second.summary["weights_digest"] == first.summary["weights_digest"]
    third = asyncrl.train(first.config, env="Acrobot-v1", run={"dir": tmp_path / "third"})
    assert third.config["env"]["id"] == "Acrobot-v1"


APP = """
import asyncrl, hydra

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(cfg):
    asyncrl.train(cfg)

main()
"""
APP_CONFIG = """
defaults: [algo: ppo, env: cartpole, _self_]
hydra: {searchpath: [pkg://asyncrl.configs], sweep: {dir: out}, job: {chdir: true}}
launcher: inline
seed: 0
stop: {steps: 512}
eval: {every: null}
run: {dir: "${hydra:runtime.output_dir}"}
"""


def test_train_takes_the_config_of_the_users_own_hydra_main(shell, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text(APP_CONFIG)
    shell("python", "app.py", "--multirun", "seed=4,5")
    runs = [asyncrl.Run(tmp_path / f"out/{x}") for x in (0, 1)]
    assert [(run.config["seed"], run.summary["env_steps"]) for run in runs] == [(4, 512), (5, 512)]
    assert runs[0].config["algo"]["lr"] == 0.002  # The preset's.


def test_the_optuna_sweeper_maximises_the_return_and_survives_a_failed_trial(shell, tmp_path):
    (tmp_path / "break-a").touch()
    words = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "+env.kwargs.name=a,b"
    words = "asyncrl", "train", "-m", *QUICK, *words, "+env.kwargs.pay=interval(0,1)"
    assert "trials failed" in shell(*words, "run.dir=out", code=1).stderr
    runs = [asyncrl.Run(tmp_path / f"out/{x}") for x in range(5)]
    pays = [run.summary["return_mean"] for run in runs if run.summary["status"] == "finished"]
    results = yaml.safe_load((tmp_path / "out/optimization_results.yaml").read_text())
    assert len(pays) > 1 and results["best_value"] == max(pays)


CALLBACK = """
import os, pathlib
from hydra.experimental.callback import Callback

class Note(Callback):
    def on_job_end(self, config, job_return, **_):
        pathlib.Path("noted").write_text(str(config.stop.steps))
"""


@pytest.mark.slow
def test_hydra_runs_a_job_that_asks_for_its_callbacks_and_its_folder(shell, tmp_path):
    (tmp_path / "own.py").write_text(CALLBACK)
    block = "hydra: {callbacks: {note: {_target_: own.Note}}, job: {chdir: true}}"
    (tmp_path / "main.yaml").write_text(block)
    shell("asyncrl", "train", "-cn", "main.yaml", *QUICK, "run.dir=run")
    assert (tmp_path / "run/noted").read_text() == "64"
    assert summary(tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
def test_a_joblib_sweep_shares_the_cores_leaves_when_killed_and_goes_on(shell, tmp_path):
    slow, root = [tmp_path / "slow-0", tmp_path / "slow-1"], tmp_path / "out"
    for file in slow:
        file.touch()
    words = *QUICK, "stop.steps=2048", "checkpoint.seconds=0", "+env.kwargs.name=0,1,2"
    words += "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=out"
    process = shell.start("asyncrl", "train", "-m", *words)
    shell.wait_until(lambda: saved_steps(root / "0") and saved_steps(root / "1"), 200)
    children = kill(process, whole_tree=False)
    shell.wait_until(lambda: have_gone(children), 30)
    cores = [set(json.loads((tmp_path / f"cores-{x}").read_text())) for x in (0, 1)]
    assert cpu.cores() == 1 or not cores[0] & cores[1]
    for file in slow:
        file.unlink()
    assert shell("asyncrl", "resume", "out").stdout.endswith("\n3 finished.\n")
    assert [len(asyncrl.Run(root / x).record.starts) for x in "012"] == [2, 2, 1]


ON_GPU = """
import os, pathlib, time, torch
import gymnasium

torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2

def make():
    '''An env that computes on a GPU would start a context on the first that it sees.'''
    if os.getppid() != {tests}:
        pathlib.Path(f"seen-{{os.getpid()}}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        while len(list(pathlib.Path().glob("seen-*"))) < 2:
            time.sleep(0.02)
        raise OSError("there is no real GPU")
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.slow
def test_each_joblib_job_sees_only_its_own_gpu_from_the_start(shell, tmp_path):
    (tmp_path / "on_gpu.py").write_text(ON_GPU.format(tests=os.getpid()))
    shell.env["CUDA_VISIBLE_DEVICES"] = "4,6"
    words = "env=on_gpu.make device=cuda seed=0,1 hydra/launcher=joblib hydra.launcher.n_jobs=2"
    assert "no real GPU" in shell("asyncrl", "train", "-m", *words.split(), code=1).stderr
    assert sorted(x.read_text() for x in tmp_path.glob("seen-*")) == ["4", "6"]
