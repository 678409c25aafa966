import pytest
import torch
from gymnasium.spaces import Discrete

import asyncrl
from asyncrl.models.config import ModelConfig
from tests.batches import OBSERVATIONS, fragments
from tests.probes import Constant, Masked, Match


def test_its_targets_are_pengs_q_lambda_over_the_legal_actions():
    config = asyncrl.PQN.Config(gamma=0.9, trace_lambda=0.6)
    model = asyncrl.PQN.Model(OBSERVATIONS, Discrete(2), ModelConfig([8]), config)
    batch = fragments().map(torch.as_tensor)
    batch.action_mask, batch.next_action_mask = torch.rand(2, 8, 4, 1) < 0.5
    done = batch.terminated | batch.truncated
    for key in "action_mask", "next_action_mask":
        batch[key] = torch.cat([batch[key], ~batch[key]], -1)
    for key in "obs", "action_mask":
        batch[f"next_{key}"][:-1][~done[:-1]] = batch[key][1:][~done[:-1]]
    with torch.no_grad():
        returns = asyncrl.PQN(model, config).prepare(model, batch).returns
        best = model(batch.next_obs)[batch.next_action_mask.flatten(0, 1)].view(8, 4)
    for row in range(4):
        later = None
        for t in reversed(range(8)):
            ahead = best[t, row] * ~batch.terminated[t, row]
            ahead = ahead if later is None or done[t, row] else 0.4 * ahead + 0.6 * later
            later = batch.reward[t, row] + 0.9 * ahead
            assert returns[t, row].item() == pytest.approx(later.item(), abs=1e-5)


@pytest.mark.parametrize(("lr", "learns"), [(3e-3, True), (0, False)])
def test_it_learns_to_follow_the_observation(train, lr, learns):
    algo = {"lr": lr, "epochs": 4, "epsilon_steps": 500}
    run = train("pqn", env=Match, algo=algo, model={"hidden": [16]}, stop={"steps": 600}, seed=1)
    assert (asyncrl.evaluate(run, 20)["return_mean"] == 1) == learns
    assert asyncrl.load(run).model.env_steps == run.summary["env_steps"]


@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 2.5)])
@pytest.mark.slow
def test_a_time_limit_is_not_an_ending(train, ending, value):
    algo = {"gamma": 0.9, "lr": 0.01, "lr_schedule": "linear", "trace_lambda": 0.95, "epochs": 4}
    run = train(
        "pqn",
        env={"factory": Constant, "kwargs": {"length": 5, "ending": ending}},
        algo=algo | {"rollout": 20, "batch_size": 80},
        model={"hidden": [16]},
        stop={"steps": 12_000},
    )
    assert asyncrl.load(run).value([1.0]) == pytest.approx(value, abs=0.4)


def test_it_obeys_masks(train):
    assert asyncrl.evaluate(train("pqn", env=Masked), 3, deterministic=False)["lengths"] == [3] * 3
