import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import Batch
from asyncrl.envs.tasks import Recall
from tests.batches import learner_and_batches
from tests.probes import vector


def test_states_are_those_of_acting_step_by_step_from_the_start_of_the_burn_in():
    learner, _ = learner_and_batches(asyncrl.DQN, width=6, recurrent=True)
    model, obs, stored = learner.modules["default"], torch.randn(7, 3, 4), torch.randn(7, 3, 6)
    starts = torch.tensor([0, 2, 3])
    padding = torch.arange(7)[:, None] < starts
    steps = Batch(obs=obs, state=stored, padding=padding)
    batch = Batch(steps.map(lambda x: x[3:]), burn_in=steps.map(lambda x: x[:3]))
    batch.last = torch.tensor([1, 2, 3, 3])[:, None].expand(4, 3)
    batch.reward = torch.zeros(4, 3)
    rows = learner.remember("default", batch).map(lambda x: x.unflatten(0, (4, 3)))
    for row, start in enumerate(starts):
        states = {int(start): stored[start, row][None]}
        for t in range(start, 7):
            inputs = Batch(obs=obs[t, row][None], state=states[t])
            states[t + 1] = model.act(inputs, True)["next_state"]
        for key, times in ("state", [3, 4, 5, 6]), ("next_state", [5, 6, 7, 7]):
            torch.testing.assert_close(rows[key][:, row], torch.cat([states[t] for t in times]))
    torch.testing.assert_close(rows.target_state, rows.next_state)
    assert rows.state.requires_grad and not rows.target_state.requires_grad


@pytest.mark.parametrize(
    ("recurrent", "mode", "learners"), [(True, None, 1), (True, "NextStep", 2), (False, None, 1)]
)
@pytest.mark.slow
def test_only_a_recurrent_dqn_recalls_a_cue(replay_train, recurrent, mode, learners):
    run = replay_train(
        "dqn",
        env=vector(Recall, mode, length=5) if mode else lambda: Recall(5),
        model={"recurrent": recurrent},
        algo={"lr": 0.005, "updates_per_step": 0.125, "target_every": 10, "epsilon_steps": 1000},
        replay={"sampler": {"length": 4, "burn_in": 4}} if recurrent else {},
        learners={"count": learners},
        stop={"steps": 3000},
    )
    score = asyncrl.evaluate(run, 100)["return_mean"]
    assert score == 1 if recurrent else 0.35 < score < 0.65
    assert asyncrl.load(run).value(np.array([1, 0])) > 0.3


def test_a_target_that_forgets_the_state_is_refused(replay_train):
    class Forgetful(asyncrl.DQN):
        def returns(self, model, batch):
            return batch.reward + batch.discount * self.target(batch.next_obs).amax(1)

    with pytest.raises(asyncrl.PartFailed, match="needs its state too"):
        replay_train(Forgetful, env=Recall, model={"recurrent": True})
