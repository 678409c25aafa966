"""Every algorithm on a device that is not the CPU. It patches torch, so it has its own process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import asyncrl
from asyncrl.config.overrides import merge
from asyncrl.data import leaves
from asyncrl.models.inference import Inference
from asyncrl.runs.files import exclusively

ON_POLICY = {"algo": {"rollout": 8, "batch_size": 32, "minibatch_size": 16, "epochs": 2}}
OFF_POLICY = {
    "algo": {"rollout": 4, "train_every": 8, "batch_size": 8, "learning_starts": 16}
    | {"updates_per_step": 0.5},
    "replay": {"capacity": 200},
}
OFFLINE = {"algo": {"batch_size": 2, "dataset": "any-v0"}, "eval": {"every": None}}
PENDULUM, PIXELS = {"env": {"id": "Pendulum-v1"}}, {"env": {"factory": "tests.probes.Pixels"}}
IMAGE = 2 * 36 * 36
COUNTS = "syncs", "uploads", "uploaded_bytes", "downloads"
CASES = {
    **{name: (name, ON_POLICY) for name in ("ppo", "impala", "appo")},
    "ppo, vector": ("ppo", ON_POLICY | {"env": {"id": "CartPole-v1", "backend": "vector"}}),
    "ppo, recurrent": ("ppo", ON_POLICY | {"model": {"recurrent": True}}),
    "ppo, bf16": ("ppo", ON_POLICY | PENDULUM | {"precision": "bf16"}),
    "ppo, pixels": ("ppo", ON_POLICY | PIXELS),
    "ppo, one GPU": ("ppo", ON_POLICY | {"device": "counting:2"}),
    "dqn": ("dqn", OFF_POLICY),
    "dqn, pixels": ("dqn", OFF_POLICY | PIXELS),
    "dqn, no room": ("dqn", OFF_POLICY | PIXELS),
    **{
        name: (name, OFF_POLICY | PENDULUM)
        for name in ("ddpg", "td3", "sac", "redq", "tqc", "crossq")
    },
    "dqn, recurrent": ("dqn", OFF_POLICY | {"model": {"recurrent": True}}),
    "pqn": ("pqn", ON_POLICY),
    **{name: (name, OFFLINE | PENDULUM) for name in ("bc", "iql", "td3bc")},
}


@pytest.fixture(scope="module")
def found(tmp_path_factory, worker_id):
    """Measured once, by whichever of pytest's workers asks first."""
    base = tmp_path_factory.getbasetemp()
    with exclusively(folder := (base if worker_id == "master" else base.parent) / "placement"):
        if not (folder / "found.json").exists():
            command = [sys.executable, "-m", "tests.compute.test_placement", folder]
            subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_an_update_waits_once_at_its_end_and_sends_each_array_once(found, name):
    algorithm, _ = CASES[name]
    # The ends of episodes twice over, the running returns, and twice the valid rows.
    derived = 4 * (algorithm in ("ppo", "impala", "appo", "pqn")) + 2 * ("vector" in name)
    assert len(found[name]["update"]) > 1
    for call in found[name]["update"]:
        assert call["syncs"] == 1, call["sites"]
        assert call["uploads"] == call["arrays"] + derived and call["downloads"] <= 3


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("bc", "iql", "td3bc")])
def test_a_forward_pass_waits_once(found, name):
    counts = {(call["syncs"], call["uploads"] - call["arrays"]) for call in found[name]["act"]}
    assert counts == {(1, 0)}


def test_images_go_as_bytes_and_next_obs_is_made_on_the_device(found):
    assert all(
        32 * IMAGE < x["uploaded_bytes"] < 56 * IMAGE for x in found["ppo, pixels"]["update"]
    )


def test_replay_is_on_the_device_if_it_fits(found):
    assert all(x["uploaded_bytes"] < IMAGE for x in found["dqn, pixels"]["update"])
    assert all(x["uploaded_bytes"] > 64 * IMAGE for x in found["dqn, no room"]["update"])
    assert found["dqn, pixels"]["weights"] == found["dqn, no room"]["weights"]


@pytest.mark.parametrize(("name", "indices"), [("ppo", "01"), ("ppo, one GPU", "22")])
def test_the_learner_and_the_server_get_a_device_each_unless_one_is_named(found, name, indices):
    assert [found[name][kind][-1]["on"] for kind in ("update", "act")] == [
        f"counting:{index}" for index in indices
    ]


def measure(folder):
    from tests.compute import counting_device as device

    calls = {}

    def counted(kind, method):
        def wrapper(self, inputs, *args):
            device.reset()
            result = method(self, inputs, *args)
            on_host = [x for _, x in leaves(inputs) if not isinstance(x, torch.Tensor)]
            place = next((self.model if kind == "act" else self.modules["default"]).parameters())
            facts = {"arrays": len(on_host), "sites": device.sync_sites[:], "on": str(place.device)}
            counts = {key: device.counts[key] for key in COUNTS}
            calls[kind].append(counts | facts)
            return result

        return wrapper

    asyncrl.Learner.update = counted("update", asyncrl.Learner.update)
    forward = Inference.__call__
    for name, (algorithm, own) in CASES.items():
        calls = {"update": [], "act": []}
        if name == "bc":
            Inference.__call__ = forward
            asyncrl.record(folder / "sac", "any-v0", episodes=1)
        Inference.__call__ = counted("act", forward)
        device.memory = (1000 if "no room" in name else 10**9), 10**9
        settings = {
            "env": own.get("env", {"id": "CartPole-v1"}),
            "device": "counting",
            "launcher": "inline",
            "actors": {"loops": 4},
            "model": {"hidden": [8]},
            "stop": {"steps": 64},
            "run": {"dir": folder / name},
        }
        run = asyncrl.train(algorithm, quiet=True, **merge(settings, own))
        weights = sum(x.abs().sum().item() for x in asyncrl.load(run).model.parameters())
        yield name, calls | {"weights": weights}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["MINARI_DATASETS_PATH"] = os.environ["ASYNCRL_HOME"] = str(folder)
    (folder / "found.json").write_text(json.dumps(dict(measure(folder))))
