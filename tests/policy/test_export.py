import json
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from tests.envs.test_spaces import Sampled
from tests.probes import Masked

RUNNER = """
import sys, torch
sys.modules["asyncrl"] = None  # Importing it now fails.
extra = {"description.json": ""}
policy = torch.export.load("policy.pt2", extra_files=extra).module()
print(extra["description.json"])
steps, state, actions = torch.load("steps.pt"), torch.load("state.pt"), []
for inputs in steps:
    result = policy(*inputs, *state)
    action, *state = result if state else [result]
    actions.append(action)
torch.save(actions, "actions.pt")
"""
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
FRAMES = spaces.Box(0, 255, (4, 36, 40), np.uint8)
MIXED = spaces.Dict(image=IMAGE, cell=spaces.Discrete(4, start=2), x=spaces.Box(0, 9, (2,), float))


@pytest.mark.parametrize(
    ("make", "recurrent", "inputs"),
    [
        (lambda: Sampled(spaces.Box(5, 9, (3,)), spaces.Box(0, 10, (2,))), False, ["obs"]),
        (lambda: Sampled(MIXED, spaces.MultiDiscrete([3, 4])), True, ["obs", "state"]),
        (lambda: Sampled(FRAMES, spaces.Box(0, 10, (2,))), False, ["obs"]),
        (lambda: Masked("info"), True, ["obs", "action_mask", "state"]),
        (lambda: Masked("obs", multi=True), False, ["obs"]),
    ],
)
@pytest.mark.slow
def test_an_exported_policy_acts_alike_without_asyncrl(
    train, shell, tmp_path, make, recurrent, inputs
):
    run = train(env=make, model={"recurrent": recurrent}, algo={"lr": 0.01})
    assert "Warning" not in shell("asyncrl", "export", run.dir, "policy.pt2").stderr
    policy, env, steps, expected = asyncrl.load(run), make(), [], []
    for seed in range(20):
        obs, info = env.reset(seed=seed)
        expected.append(policy.act(obs, info=info))
        row = asyncrl.Batch(obs=obs).map(lambda x: torch.from_numpy(np.array([x])))
        steps.append([row.obs, *(torch.from_numpy(mask[None] > 0) for mask in info.values())])
    torch.save(steps, tmp_path / "steps.pt")
    torch.save([torch.zeros(1, policy.model.state_size)] * recurrent, tmp_path / "state.pt")
    description = json.loads(shell(sys.executable, "-c", RUNNER).stdout)
    assert list(description["inputs"]) == inputs
    actions = torch.cat(torch.load(tmp_path / "actions.pt")).numpy()
    np.testing.assert_allclose(actions, expected, atol=1e-5)


class Branching(asyncrl.PPO):
    class Model(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            return super().act(inputs, bool(inputs.obs.sum() > 0))


def test_a_model_that_cannot_be_traced_is_refused_with_the_cause(train, shell, tmp_path):
    run = train(Branching, env="cartpole")
    error = shell("asyncrl", "export", run.dir, "policy.pt2", code=2).stderr
    assert "cannot trace Model.act" in error and not (tmp_path / "policy.pt2").exists()
