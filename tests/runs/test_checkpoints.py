import collections

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import ConfigError
from asyncrl.runs import checkpoints
from tests.probes import Counter


def test_user_state_comes_back_whole_and_loads_without_running_code(tmp_path):
    state = {
        "arrays": [np.arange(6).reshape(2, 3).T, np.float32(2), np.zeros(0), np.array(["a"])],
        "counts": collections.Counter({(np.int64(1), 2): 3}),
        "plain": ({1, 2}, None, b"x", 2**100),
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    store = checkpoints.Checkpoints(tmp_path)
    store.save({"progress": {"env_steps": 5}, "state": state}, keep=1)
    assert torch.load(store.find(), weights_only=True)["format"] == checkpoints.FORMAT
    np.testing.assert_equal(checkpoints.read(store.find())["state"], state)


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    store = checkpoints.Checkpoints(tmp_path)
    store.save_best({"state": 1})
    with pytest.raises(TypeError, match="cannot hold a object"):
        store.save_best({"state": object()})
    assert checkpoints.read(store.find("best"))["state"] == 1
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_the_last_few_and_the_best_are_kept_and_can_be_chosen(train):
    class Declining(Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -self.total, *rest

    run = train(env=Declining, checkpoint={"seconds": 0, "keep": 2}, eval={"every": 32})
    names = sorted(path.name for path in (run.dir / "checkpoints").iterdir())
    assert names == ["best.pt", "step-000000096.pt", "step-000000128.pt"]
    choices = {
        "last": 128,
        "best": 32,
        96: 96,
        names[1]: 96,
        str(run.dir / "checkpoints/best.pt"): 32,
    }
    for choice, step in choices.items():
        assert asyncrl.evaluate(run, 1, checkpoint=choice)["env_steps"] == step
    assert asyncrl.load(run, "best").value([0]) != asyncrl.load(run).value([0])
    with pytest.raises(ConfigError, match=r"no checkpoint 5\. Choose from: 128, 96, best, last"):
        asyncrl.load(run, 5)


def flip_a_weight(content):
    middle = len(content) // 3
    return content[:middle] + bytes(x ^ 1 for x in content[middle:][:300]) + content[middle + 300 :]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-100], flip_a_weight])
def test_a_damaged_checkpoint_is_refused_and_the_others_are_offered(train, damage):
    run = train(env=Counter)
    last = checkpoints.Checkpoints(run.dir).find()
    last.write_bytes(damage(last.read_bytes()))
    for use in (asyncrl.load, asyncrl.evaluate, asyncrl.resume):
        with pytest.raises(ConfigError, match=r"128\.pt is damaged.*step-000000000\.pt"):
            use(run)


def test_a_newer_format_asks_for_an_upgrade(train):
    run = train(env=Counter)
    torch.save({"format": 99}, checkpoints.Checkpoints(run.dir).find())
    with pytest.raises(ConfigError, match=r"format 99.*Upgrade"):
        asyncrl.load(run)


def test_a_tensor_with_two_names_is_saved_once(tmp_path):
    shared = torch.zeros(100_000)
    checkpoints.Checkpoints(tmp_path).save(
        {"progress": {"env_steps": 0}, "a": shared, "b": shared}, 1
    )
    assert checkpoints.Checkpoints(tmp_path).find().stat().st_size < 1.1 * shared.nbytes


def test_a_resumed_run_names_the_step_of_its_checkpoint(train, capsys):
    settings = {"checkpoint": {"seconds": 0, "keep": 9}, "run": {"log_seconds": 1000}}
    run = train(env="CartPole-v1", **settings)
    step = list(checkpoints.Checkpoints(run.dir).by_step())[-2]
    assert step and step not in [row["env_steps"] for row in run.metrics]
    asyncrl.resume(run, checkpoint=step)
    assert f"Going on from step {step}." in capsys.readouterr().out
