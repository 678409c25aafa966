import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from asyncrl import PPO, ActorCritic, Batch, Learner
from asyncrl.learners.adam import Adam


def model():
    return ActorCritic(Box(-1, 1, (2,)), Discrete(2))


class Regression(Learner):
    def loss(self, model, batch):
        error = (model.value(batch) - batch.target).square().mean()
        self.log("error", error)
        return error


def examples(target):
    obs = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
    return Batch(obs=obs, target=np.full(16, target, np.float32))


def test_adam_matches_torch_even_when_a_parameter_is_sometimes_unused():
    ours = [torch.randn(3, 2, requires_grad=True), torch.randn(4, requires_grad=True)]
    theirs = copy.deepcopy(ours)
    pairs = (ours, Adam(ours, 0.1)), (theirs, torch.optim.Adam(theirs, 0.1, eps=1e-5))
    for parameters, optimizer in pairs:
        for step in range(10):
            optimizer.zero_grad()
            sum(p.sin().sum() for p in parameters[: 1 + step % 2]).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_learner_works_alone_and_keeps_its_modules_apart():
    learner = Regression({"a": model(), "b": model(), "c": model()}, Regression.Config(lr=0.01))
    idle = copy.deepcopy(learner.modules["c"].state_dict())
    for _ in range(200):
        metrics = learner.update({"a": examples(1), "b": examples(-1)})
    assert max(metrics["a/error"], metrics["b/error"]) < 0.01
    assert learner.updates == 200
    torch.testing.assert_close(learner.modules["c"].state_dict(), idle)


def test_a_batch_for_an_unknown_module_is_refused_by_name():
    with pytest.raises(ValueError, match=r"no module 'blu'.*Did you mean blue"):
        Regression({"blue": model()}).update({"blu": examples(1)})


@pytest.mark.parametrize("optimizer", [Adam, torch.optim.RMSprop])
def test_a_restored_learner_takes_the_same_next_step(optimizer):
    class Chosen(Regression):
        def make_optimizer(self, model):
            return optimizer(model.parameters(), self.config.lr)

    first, second = Chosen(model()), Chosen(model())
    first.update(examples(1))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.update(examples(2)) == second.update(examples(2))
    torch.testing.assert_close(first.state_dict()["modules"], second.state_dict()["modules"])


def test_gradients_are_clipped_and_the_rate_follows_its_schedule():
    class Plain(Regression):
        def make_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), self.config.lr)

    learner = Plain(model(), Plain.Config(lr=1.0, lr_schedule="linear", max_grad_norm=0.5))
    weights = learner.modules["default"].parameters
    before = torch.nn.utils.parameters_to_vector(weights())
    learner.progress = 0.75
    assert learner.update(examples(100))["grad_norm"] > 10
    moved = torch.nn.utils.parameters_to_vector(weights()) - before
    assert moved.norm().item() == pytest.approx(0.25 * 0.5, rel=1e-4)


def test_a_nan_loss_is_an_error():
    with pytest.raises(FloatingPointError, match="diverged by update 1: error=nan"):
        Regression(model()).update(examples(np.nan))


def test_a_config_default_with_no_type_is_refused_and_not_ignored():
    with pytest.raises(TypeError, match=r"Config\.lr has no type"):

        class Careless(PPO):
            class Config(PPO.Config):
                lr = 0.1


def test_a_module_can_have_several_optimisers_and_its_gradients_can_be_changed():
    class Split(Regression):
        def make_optimizer(self, model):
            parts = [(model.value_head, 1.0), (model.value_encoder, 0.0)]
            return [torch.optim.SGD(part.parameters(), lr, momentum=0.5) for part, lr in parts]

        def process_gradients(self, model, gradients):
            for gradient in gradients:
                gradient.fill_(1)

    first, second = Split(model()), Split(model())
    before = first.get_weights()["default"]
    first.update(examples(1))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    second.update(examples(1))
    after = second.get_weights()["default"]
    assert (after["value_head.bias"] - before["value_head.bias"]).item() == -2.5
    assert torch.equal(after["value_encoder.layers.0.bias"], before["value_encoder.layers.0.bias"])


def test_a_joint_loss_can_use_a_frozen_module_which_keeps_its_weights_and_statistics():
    class Distilling(Learner):
        def joint_loss(self, batches):
            values = [self.modules[key].value(batch) for key, batch in batches.items()]
            return (values[0] - values[1]).square().mean()

    learner = Distilling({"teacher": model(), "student": model()}, Learner.Config(lr=0.01))
    learner.freeze_module("teacher")
    teacher, batches = learner.get_weights()["teacher"], dict.fromkeys(learner.modules, examples(0))
    losses = [learner.update(batches)["loss"] for _ in range(100)]
    assert losses[-1] < 0.05 * losses[0]
    torch.testing.assert_close(learner.get_weights()["teacher"], teacher)
    restored = Distilling({"teacher": model(), "student": model()})
    restored.load_state_dict(learner.state_dict())
    assert restored.frozen == {"teacher"}


@pytest.mark.parametrize("resumed", [False, True])
def test_a_frozen_parameter_has_no_moments_until_it_learns_as_under_torchs_adam(resumed):
    from asyncrl.learners.adam import Adam

    ours, theirs = ([torch.ones(50, requires_grad=bool(i)) for i in range(2)] for _ in range(2))
    adam, reference = Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1, eps=1e-5)
    for step in range(6):
        for parameters, optimizer in (ours, adam), (theirs, reference):
            parameters[0].requires_grad_(2 <= step != 4)
            optimizer.zero_grad()
            sum(x.square().sum() for x in parameters).backward()
            optimizer.step()
        state = adam.state_dict()
        assert state["exp_avg"][0].numel() == (50 if step >= 2 else 1)
        if resumed:
            (adam := Adam(ours, 0.1)).load_state_dict(state)
    torch.testing.assert_close(ours, theirs)
