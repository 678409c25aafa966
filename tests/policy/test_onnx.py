import json
import sys

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import asyncrl
from asyncrl.data import leaves, stack
from asyncrl.policy.export import export_policy
from tests.policy.random_policies import EVERY_KIND, FORCE, FRAMES, IMAGE, VECTOR, random_policy
from tests.probes import Masked

RUNNER = """
import sys
sys.modules.update(torch=None, asyncrl=None, gymnasium=None)  # Importing them now fails.
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
print(session.get_modelmeta().custom_metadata_map["description.json"])
steps, names = dict(np.load("steps.npz")), [x.name for x in session.get_outputs()]
sizes = [x.shape[1] for x in session.get_inputs() if x.name == "state"]
results, times, rows = {}, *next(iter(steps.values())).shape[:2]
for label, some in {"all": slice(None), "one": slice(1)}.items():
    state = {"state": np.zeros((rows, size), np.float32)[some] for size in sizes}
    for t in range(times):
        inputs = {name: x[t, some] for name, x in steps.items()}
        outputs = dict(zip(names, session.run(None, inputs | state)))
        state = {"state": outputs.pop("next_state")} if state else {}
        for name, x in outputs.items():
            results.setdefault(f"{label} {name}", []).append(x)
np.savez("actions.npz", **results)
"""
DTYPES = Tuple(
    [Box(0, 9, (2,), x) for x in ("f2", "i1", "i4", "i8", "u1", "u2", "u4", "u8")]
    + [Box(0, 1, (2,), bool), Discrete(3, start=1, dtype=np.int8), MultiDiscrete([2, 3], np.uint8)]
)
WITH_MASK = Dict(x=VECTOR, action_mask=MultiBinary(5))


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def named(nest, name):
    dotted = str.maketrans({"[": ".", "]": None, "'": None})
    return {path.translate(dotted): x for path, x in leaves(nest, name)}


def check_file(policy, shell):
    """Plays 4 steps of 5 envs, and of the first alone. Gives the description."""
    space, random, steps, expected = policy.model.actor_space, np.random.default_rng(0), [], []
    space.seed(1)
    for _ in range(4):
        obs, info = stack([space.sample() for _ in range(5)]), {}
        if policy.masked:
            legal = np.array([[1, 0, 0, 1, 0], [0, 1, 1, 0, 1], [0, 1, 0, 0, 1]], bool)
            legal = legal[random.integers(3, size=5)]
            if isinstance(obs, dict) and "action_mask" in obs:
                obs["action_mask"] = legal.astype(np.int8)
            else:
                info["action_mask"] = legal
        steps.append(named(obs, "obs") | info)
        expected.append(named(policy.act_batch(obs, info=info), "action"))
    np.savez(shell.folder / "steps.npz", **stack(steps))
    shell.env["ORT_DISABLE_TELEMETRY"] = "1"
    description = json.loads(shell(sys.executable, "-c", RUNNER).stdout)
    found = np.load(shell.folder / "actions.npz")
    for name, wanted in stack(expected).items():
        np.testing.assert_allclose(found[f"all {name}"], wanted, atol=1e-4, strict=True)
        np.testing.assert_allclose(found[f"one {name}"], wanted[:, :1], atol=1e-4, strict=True)
    assert any(len(np.unique(x)) > 1 for x in stack(expected).values())
    return description


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("algo", "obs_space", "action_space", "options"),
    [
        ("ppo", EVERY_KIND, EVERY_KIND, {"recurrent": True}),
        ("dqn", WITH_MASK, Discrete(5, start=-1), {"masked": True}),
        ("sac", IMAGE, FORCE, {}),
        slow("ppo", DTYPES, DTYPES, {}),
        slow("ppo", FRAMES, MultiDiscrete([2, 3]), {"masked": True, "cnn": "impala"}),
        slow("ppo", Discrete(9), MultiBinary(3), {}),
        slow("impala", Dict(a=IMAGE, b=VECTOR), Discrete(5), {"recurrent": True, "masked": True}),
        slow("dqn", VECTOR, Discrete(5), {"recurrent": True, "masked": True}),
        slow("sac", VECTOR, FORCE, {"recurrent": True}),
        slow("pqn", Box(0, 1, (40, 40)), Discrete(5), {}),
        slow("td3", Tuple([VECTOR, Discrete(3)]), Box(-2, 2, (2, 2), np.float64), {}),
        slow("tqc", Dict(a=VECTOR, b=VECTOR), FORCE, {"actor_keys": ["a"], "critic_keys": ["b"]}),
        slow("crossq", VECTOR, FORCE, {"normalize_obs": False}),
        slow("xqc", VECTOR, FORCE, {}),
        slow("iql", VECTOR, FORCE, {}),
        slow("td3bc", VECTOR, Box(0, 1, ()), {}),
    ],
)
def test_an_onnx_policy_acts_alike_without_torch(shell, algo, obs_space, action_space, options):
    policy = random_policy(algo, obs_space, action_space, **options)
    description = export_policy(policy, path := shell.folder / "policy.onnx")
    assert [x.name for x in shell.folder.iterdir()] == ["policy.onnx"]
    assert check_file(policy, shell) == description
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert [x.name for x in model.graph.input] == list(description["inputs"])
    assert [x.name for x in model.graph.output] == list(description["outputs"])
    assert b"tracing.py" not in path.read_bytes()


@pytest.mark.slow
def test_the_command_exports_a_trained_run(train, shell):
    run = train(env=lambda: Masked("info"), model={"recurrent": True}, algo={"lr": 0.01})
    assert shell("asyncrl", "export", run.dir, "policy.onnx").stderr == ""
    description = check_file(asyncrl.load(run), shell)
    assert list(description["inputs"]) == ["obs.t", "action_mask", "state"]
    assert description["outputs"] == {"action": "int64[batch]", "next_state": "float32[batch, 128]"}


class Counting(asyncrl.PPO):
    class Model(asyncrl.ActorCritic):
        calls = 0

        def act(self, inputs, deterministic):
            type(self).calls += 1
            return {"action": super().act(inputs, deterministic)["action"] / self.calls}


class Unconvertible(asyncrl.PPO):
    class Model(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            return {"action": super().act(inputs, deterministic)["action"].digamma()}


@pytest.mark.parametrize(
    ("algo", "cause"),
    [(Counting, "action differs from the policy's"), slow(Unconvertible, "digamma")],
)
def test_a_model_that_onnx_cannot_repeat_is_refused_and_the_old_file_stays(tmp_path, algo, cause):
    (path := tmp_path / "policy.onnx").write_text("old")
    with pytest.raises(asyncrl.ConfigError, match=cause):
        export_policy(random_policy(algo, VECTOR, FORCE), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_bad_name_or_a_missing_extra_is_refused(tmp_path, monkeypatch):
    policy = random_policy("ppo", Dict({"a.b": VECTOR, "a": Dict(b=VECTOR)}), FORCE)
    with pytest.raises(asyncrl.ConfigError, match=r"both be called a\.b"):
        export_policy(policy, tmp_path / "policy.onnx")
    with pytest.raises(asyncrl.ConfigError, match=r"\.onnx or \.pt2"):
        export_policy(policy, tmp_path / "policy.zip")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(asyncrl.ConfigError, match="pip install onnx onnxruntime onnxscript"):
        export_policy(policy, tmp_path / "policy.onnx")
