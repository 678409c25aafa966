"""Envs that work in an ordinary `for` loop, and do what a framework may not expect."""

import asyncio
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest

import asyncrl
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.source import EnvSource
from asyncrl.planning.check import check
from asyncrl.runs.migrations import migrate_config
from tests.probes import Counter, trained, vector


class Browsing(Counter):
    def __init__(self):
        super().__init__(asyncio.run(asyncio.sleep(0, 3)))
        self.loop = asyncio.new_event_loop()

    def reset(self, **kwargs):
        self.loop.run_until_complete(asyncio.sleep(0))
        return super().reset(**kwargs)

    def step(self, action):
        return asyncio.run(asyncio.sleep(0, super().step(action)))

    def close(self):
        asyncio.run(asyncio.sleep(0))
        self.loop.close()


class Serving(Counter):
    """It ends one child at once, and another when it is closed."""

    def __init__(self):
        super().__init__()
        self.start()
        self.close()
        self.start()

    def start(self):
        self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        self.child.start()

    def close(self):
        self.child.terminate()
        self.child.join(5)
        ended = self.child.exitcode
        self.child.kill()
        assert ended == -15


class Wandering(Counter):
    def __init__(self):
        super().__init__()
        os.chdir("assets")

    def step(self, action):
        assert Path("map").exists()
        return super().step(action)


@pytest.mark.parametrize("launcher", ["inline", "local"])
@pytest.mark.parametrize("env", [Browsing, Serving, Wandering])
def test_it_is_trained_evaluated_checked_and_recorded(train, env, launcher, tmp_path, monkeypatch):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/map").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    run = train(env=env, launcher=launcher, run={"dir": "run"}, eval={"every": 64, "episodes": 2})
    assert run.dir == tmp_path / "run" and run.summary["best_eval_return"] == 3
    assert asyncrl.evaluate(run, 2)["returns"] == [3, 3]
    assert asyncrl.record(run, "own-v0", 1)["returns"] == [3]
    assert not check(Composer().compose([Override("env.factory", env)]), 20).breaches
    assert Path.cwd() == tmp_path and [x.name for x in Path("assets").iterdir()] == ["map"]


def test_a_vector_env_and_a_notebook_may_have_event_loops_too(train):
    async def cell():
        return train(env=vector(Browsing))

    assert asyncio.run(cell()).summary["return_mean"] == 3


def test_the_masks_that_sb3_contrib_would_ask_for_are_obeyed(record):
    class Asked(Counter):
        def action_masks(self):
            return [self.t % 2 == 0, self.t % 2 == 1]

    _, batches = record(env=Asked)
    assert (trained(batches, "action") == trained(batches, "obs")[:, 0] % 2).all()


def pool(num_envs):
    import envpool

    return envpool.make("CartPole-v1", "gymnasium", num_envs=num_envs)


def test_an_envpool_from_a_factory_follows_the_seed(record):
    def starts(seed):
        _, batches = record(env=pool, seed=seed, actors={"groups": 2})
        return {tuple(obs) for batch in batches[:2] for obs in batch.obs[0].tolist()}

    first = starts(0)
    assert len(first) == 8 and first == starts(0) and not first & starts(1)


def test_an_atari_id_is_as_sticky_on_envpool_as_on_ale_and_an_old_run_stays_as_it_was():
    def made(**values):
        return EnvSource(EnvConfig(id="Pong-v5", **values)).make(EnvRequest(0))[0]

    sticky = made().unwrapped.ale.getFloat("repeat_action_probability")
    assert made(backend="envpool").config["repeat_action_probability"] == sticky == 0.25
    old = {"backend": "envpool", "life_terminal": None, "in_a_row": None, "kwargs": {}}
    assert migrate_config(old | {"id": "Pong-v5"})["kwargs"] == {"repeat_action_probability": 0}
    assert migrate_config(old | {"id": "Hopper-v5"})["kwargs"] == {}


WITHOUT_LINUX = """
import os, sys
del os.sched_getaffinity, os.sched_setaffinity

def deny(event, arguments):
    frame = event == "open" and str(arguments[0]).startswith(("/proc", "/sys")) and sys._getframe(1)
    while frame and frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    if frame and frame.f_globals["__name__"].startswith("asyncrl"):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])

sys.addaudithook(deny)
"""


def test_local_training_needs_nothing_that_only_linux_has(shell, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    shell.env["PYTHONPATH"] = str(tmp_path)
    words = "train algo=dqn env=CartPole-v1 stop.steps=1100 run.dir=run"
    assert "Finished" in shell(sys.executable, "-m", "asyncrl", *words.split()).stdout
    assert int(asyncrl.Run(tmp_path / "run").record.starts[0].hardware["cores"]) == os.cpu_count()
