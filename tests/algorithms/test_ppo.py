import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from asyncrl import PPO, ActorCritic, Batch, Loop
from tests.probes import Counter, Match, counted


class TenTimes(ActorCritic):
    def value(self, inputs):
        return 10 * inputs.obs[:, 0]


@pytest.mark.parametrize("rollout", [3, 6, 7])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [("truncated", [5.5, 9, 16]), ("terminated", [1.75, 1.5, 1]), ("both", [1.75, 1.5, 1])],
)
def test_returns_bootstrap_from_the_final_observation_and_stay_in_their_episode(
    train, rollout, ending, expected
):
    returns = []

    class Watched(PPO):
        Model = TenTimes

        def prepare(self, model, batch):
            returns.append(super().prepare(model, batch).returns[:, 0].tolist())
            return batch

    algo = {"gamma": 0.5, "gae_lambda": 1, "normalize_reward": False}
    train(
        Watched,
        env={"factory": Counter, "kwargs": {"ending": ending}},
        algo=algo | {"rollout": rollout, "batch_size": rollout},
        stop={"steps": 1},
    )
    # A seventh step ends the fragment within an episode: 1 + 0.5 * V(1).
    assert returns[0] == [*expected, *expected, 6][:rollout]


@pytest.mark.parametrize("inference", ["local", "server"])
@pytest.mark.parametrize("launcher", ["inline", "local"])
@pytest.mark.slow
def test_cartpole_is_learned_wherever_the_parts_run(train, inference, launcher):
    run = train(
        env="cartpole",
        inference=inference,
        launcher=launcher,
        actors={"processes": 2, "loops": 8},
        algo={"rollout": 32, "batch_size": 512, "epochs": 4},
        stop={"steps": 100_000, "score": 200, "window": 20},
    )
    assert run.summary["stopped_by"] == "stop.score"


@pytest.mark.parametrize("continuous", [False, True])
def test_the_ratio_is_one_before_the_first_step_of_every_batch_when_there_is_no_lag(
    train, continuous
):
    run = train(env={"factory": Match, "kwargs": {"continuous": continuous}}, algo={"max_lag": 0})
    assert [row["learner/approx_kl"] for row in run.metrics] == pytest.approx([0] * 4, abs=1e-9)


def test_the_loss_and_its_gradient_are_those_of_the_paper():
    torch.manual_seed(0)
    model = ActorCritic(Box(-1, 1, (3,)), Discrete(4))
    batch = Batch(obs=torch.randn(64, 3), action=torch.randint(4, (64,)), returns=torch.randn(64))
    batch.advantage, batch.log_prob = torch.randn(64), np.log(0.25) + 0.4 * torch.randn(64)
    ours = PPO(model, PPO.Config(entropy_coef=0.1)).loss(model, batch)
    outputs = model(batch)
    policy = torch.distributions.Categorical(logits=outputs.policy.log_probs)
    ratio = (policy.log_prob(batch.action) - batch.log_prob).exp()
    surrogate = torch.min(ratio * batch.advantage, ratio.clamp(0.8, 1.2) * batch.advantage)
    papers = (
        0.5 * (outputs.value - batch.returns) ** 2 - surrogate - 0.1 * policy.entropy()
    ).mean()
    torch.testing.assert_close(ours, papers)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, model.parameters()) for x in (ours, papers))
    )


def test_equal_advantages_are_not_blown_up_by_rounding():
    for count in range(2, 200):
        values = torch.full((count,), 0.1)
        assert torch.equal(Batch().standardize(values), values)


def test_values_for_targets_have_no_dropout_and_each_module_has_its_own_minibatches():
    class Dropping(ActorCritic):
        def value(self, inputs):
            return torch.nn.functional.dropout(torch.ones(len(inputs.obs)), 0.5, self.training)

    class Watched(PPO):
        def prepare(self, model, batch):
            assert all(x.eq(1).all() for x in self.values(model, batch))
            return super().prepare(model, batch)

        def loss(self, model, batch):
            sizes[self.module_id].append(len(batch.obs))
            return super().loss(model, batch)

    def steps(length):
        zeros = np.zeros((length, 1))
        return Batch(counted(length), action=zeros.astype(int), log_prob=zeros.astype("f"))

    sizes = {"short": [], "long": []}
    models = {key: Dropping(Counter.observation_space, Discrete(2)) for key in sizes}
    Watched(models, {"epochs": 2, "minibatch_size": 4}).update(
        {"short": steps(4), "long": steps(8)}
    )
    assert sizes == {"short": [4] * 2, "long": [4] * 4}


def test_a_recurrent_learner_sees_what_the_actor_saw_after_an_act_that_was_not_observed(train):
    class Peeking(Loop):
        async def run_episode(self):
            step = await self.reset()
            while not step.done:
                await self.agent.act(step)
                step = await self.step(action := await self.agent.act(step))
                await self.agent.observe(action, step)

    class Checked(PPO):
        def prepare(self, model, batch):
            torch.testing.assert_close(model(batch).next_state, batch.next_state)
            return super().prepare(model, batch)

    fixed = {"algo": {"lr": 0}, "model": {"recurrent": True, "normalize_obs": False}}
    assert train(Checked, env=Counter, loop=Peeking, **fixed).summary["updates"]
