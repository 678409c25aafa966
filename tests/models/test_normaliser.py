"""Values that differ must still differ once they are standardised."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import asyncrl
from asyncrl.models.observations import CLIP
from tests.probes import Counter

GRID = torch.arange(12.0)[:, None]


def normaliser(space):
    return asyncrl.ActorCritic(space, Discrete(2)).preprocess


def keeps_apart(standardised):
    return bool((standardised.diff(dim=0) > 0.05).all())


@pytest.mark.parametrize("space", [Box(0, 11, (1,)), Box(-np.inf, np.inf, (1,), np.float64)])
def test_a_feature_that_has_never_varied_is_not_amplified(space):
    preprocess = normaliser(space)
    for _ in range(3):
        preprocess.update(torch.full((100, 1), 9.1, dtype=torch.float64))
    assert keeps_apart(preprocess(GRID))


@pytest.mark.parametrize("spread", [0, 0.01])
def test_a_desired_goal_is_read_as_the_same_achieved_goal_is(spread):
    preprocess = normaliser(Dict(achieved_goal=Box(0, 11, (1,)), desired_goal=Box(0, 11, (1,))))
    preprocess.update({"achieved_goal": GRID, "desired_goal": 9 + spread * GRID.sin()})
    seen = preprocess({"achieved_goal": GRID, "desired_goal": GRID})
    torch.testing.assert_close(seen["desired_goal"], seen["achieved_goal"])
    assert keeps_apart(seen["desired_goal"])


def test_rare_values_that_recur_are_told_apart_also_after_a_reload():
    preprocess, other = (normaliser(Box(0, 11, (1,))) for _ in range(2))
    for _ in range(40):
        preprocess.update(torch.cat([GRID, torch.zeros(20_000, 1)]))
    other.load_state_dict(preprocess.state_dict())
    other.update(torch.zeros(100, 1))
    assert keeps_apart(preprocess(GRID)) and keeps_apart(other(GRID))


def test_one_outlier_hardly_changes_the_scale():
    preprocess = normaliser(Box(-np.inf, np.inf, (1,)))
    preprocess.update(torch.tensor([[-1.0], [1.0]]).repeat(500_000, 1))
    preprocess.update(torch.tensor([[50.0]]))
    assert preprocess(torch.ones(1, 1)).item() == pytest.approx(0.9, abs=0.01)


def test_saved_statistics_give_what_they_always_gave():
    preprocess = normaliser(Box(0, 11, (1,)))
    moments = {"count": torch.tensor(500), "mean": torch.tensor([9]), "variance": torch.zeros(1)}
    saved = {f"moments.{key}": x for key, x in moments.items()}
    saved |= {"mean": torch.tensor([9]), "scale": torch.tensor([1e4])}
    preprocess.load_state_dict({f"parts.0.{key}": x for key, x in saved.items()})
    assert preprocess(GRID)[:, 0].tolist() == [-CLIP] * 9 + [0] + [CLIP] * 2


def test_observations_that_only_a_sampler_gives_are_told_apart(replay_train):
    class Far(asyncrl.Sampler):
        def sample(self, size):
            batch = super().sample(size)
            batch.obs[0] = 22
            return batch

    run = replay_train("dqn", env=Counter, replay={"sampler": Far}, stop={"steps": 256})
    assert keeps_apart(asyncrl.load(run).model.preprocess(2 * GRID))
