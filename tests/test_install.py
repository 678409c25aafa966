"""The package as users get it: installed elsewhere, and used from a script and a notebook."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent

CLASSES = """
import gymnasium, numpy as np, asyncrl

class Lever(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), float(action), False, False, {}

class Contrary(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            step = await self.step(action)
            await self.agent.observe(action, step._replace(reward=-step.reward))

gymnasium.register("Lever-v0", Lever, max_episode_steps=5)
print("top level")
"""
TRAINING = """
for launcher, loop in [("local", Contrary), ("inline", asyncrl.Loop)]:
    run = asyncrl.train("ppo", env="Lever-v0", loop=loop, launcher=launcher, stop={"steps": 4000})
    print("result", asyncrl.load(run.dir).act([0.0]), asyncrl.evaluate(run)["return_mean"])
"""


def assert_trained(output):
    assert output.count("top level") == 1
    assert [line for line in output.splitlines() if "result" in line] == [
        "result 0 0.0",
        "result 1 5.0",
    ]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_trains_from_the_shell_and_from_an_unguarded_script(
    shell, tmp_path, source
):
    copy, home = tmp_path / "source", tmp_path / "venv"
    for name in ("asyncrl", "configs"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    venv.create(home)
    # The dependencies of this environment, but not its .pth files, which lead to the checkout.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    del shell.env["PYTHONPATH"]
    if source == "wheel":
        shell(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", copy)
        (target,) = tmp_path.glob("dist/*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run(["git", *identity, *command], cwd=copy, check=True, capture_output=True)
        target = f"git+file://{copy}"
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    shell(home / "bin/python", "-m", "pip", "install", *offline, target)
    shutil.rmtree(copy)

    where = shell(home / "bin/python", "-c", "import asyncrl; print(asyncrl.__file__)").stdout
    assert where.startswith(str(packages))
    shell(home / "bin/asyncrl", "train", "env=cartpole", "stop.steps=2000", "run.dir=run")
    assert "lr_schedule: linear" in (tmp_path / "run/config.yaml").read_text()
    (tmp_path / "script.py").write_text(CLASSES + TRAINING)
    assert_trained(shell(home / "bin/python", "script.py").stdout)


@pytest.mark.slow
def test_a_notebook_trains_with_its_own_env_and_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix) / "share/jupyter"))
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, (CLASSES, TRAINING)))
    )
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert_trained("".join(out.get("text", "") for cell in notebook.cells for out in cell.outputs))
