"""Every algorithm on a device that is not the CPU. It patches torch, so it has its own process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import asyncrl
from asyncrl.data import leaves, length
from asyncrl.families.tensor_collector import TensorCollector
from asyncrl.models.inference import Inference
from asyncrl.replay.tensor_buffer import TensorBuffer
from asyncrl.runs.files import exclusively
from tests.compute import cases
from tests.compute.cases import OFF_POLICY, ON_POLICY, PIXELS, train_case

IMAGE, WIDE = 2 * 36 * 36, 10_000
COUNTS = "syncs", "uploads", "uploaded_bytes", "downloads"
CASES = cases.CASES | {
    "ppo, vector": ("ppo", ON_POLICY | {"env": {"id": "CartPole-v1", "backend": "vector"}}),
    "ppo, one GPU": ("ppo", ON_POLICY | {"device": "counting:2"}),
    "ppo, padded": ("ppo", ON_POLICY | PIXELS | {"actors": {"processes": 2, "loops": 20}}),
    "dqn, no room": ("dqn", OFF_POLICY | PIXELS),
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
def test_a_forward_pass_has_one_copy_in_and_one_wait(found, name):
    assert {(call["syncs"], call["uploads"]) for call in found[name]["act"]} == {(1, 1)}


def test_a_repeatable_pass_serves_a_whole_request_and_sends_no_padding(found):
    calls = found["ppo, padded"]["act"]
    assert max(call["rows"] for call in calls) > 1
    assert all(call["uploaded_bytes"] < (call["rows"] + 1) * IMAGE for call in calls)
    assert {call["block"] for call in calls} == {40}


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


def test_an_env_of_tensors_sends_no_observation_through_the_host(found):
    assert {call["method"] for call in found["tensors"]} == {"_collect", "insert", "read"}
    for call in found["tensors"]:
        assert call.get("uploaded_bytes", 0) + call.get("downloaded_bytes", 0) < WIDE
        assert call.get("syncs", 0) <= 4, "It waits for each fragment, and not for each step."


def measure(folder):
    from tests.compute import counting_device as device

    calls = {}

    def counted(kind, method):
        def wrapper(self, *args, **kwargs):
            device.reset()
            result, inputs = method(self, *args, **kwargs), args[kind == "act"]
            on_host = [x for _, x in leaves(inputs) if not isinstance(x, torch.Tensor)]
            place = next((self.model if kind == "act" else self.modules["default"]).parameters())
            facts = {"arrays": len(on_host), "sites": device.sync_sites[:], "on": str(place.device)}
            if place.is_cpu:  # An offline case's teacher.
                return result
            if kind == "act":
                facts |= {"rows": length(inputs["obs"]), "block": length(result["action"])}
            counts = {key: device.counts[key] for key in COUNTS}
            calls[kind].append(counts | facts)
            return result

        return wrapper

    asyncrl.Learner.update = counted("update", asyncrl.Learner.update)
    Inference._forward = counted("act", Inference._forward)
    for number, (name, case) in enumerate(CASES.items()):
        calls = {"update": [], "act": []}
        device.memory = (1000 if "no room" in name else 10**9), 10**9
        run = train_case(case, folder / f"run{number}", device="counting", inference="server")
        weights = sum(x.abs().sum().item() for x in asyncrl.load(run).model.parameters())
        yield name, calls | {"weights": weights}
    calls = {"update": [], "act": []}  # Or the next run would add to those of the last case.
    yield "tensors", list(measure_tensors(device, folder / "tensors"))


class Wide:
    """An env of tensors on the device, whose observations are far larger than its flags."""

    single_observation_space, single_action_space = Box(-1, 1, (WIDE,)), Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.obs = torch.ones(num_envs, WIDE).to("counting")

    def reset(self, *, seed=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, action.float(), action > 0, action < 0, {}


def measure_tensors(device, folder):
    """What crosses to and from the host while a round is collected, stored and sampled."""
    seen = []

    def counted(method):
        def wrapper(*args, **kwargs):
            device.reset()
            result = method(*args, **kwargs)
            seen.append({"method": method.__name__, **device.counts})
            return result

        return wrapper

    TensorCollector._collect = counted(TensorCollector._collect)
    TensorBuffer.insert, TensorBuffer.read = map(counted, (TensorBuffer.insert, TensorBuffer.read))
    train_case(("dqn", OFF_POLICY | {"env": Wide}), folder, device="counting")
    return seen


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["MINARI_DATASETS_PATH"] = os.environ["ASYNCRL_HOME"] = str(folder)
    (folder / "found.json").write_text(json.dumps(dict(measure(folder))))
