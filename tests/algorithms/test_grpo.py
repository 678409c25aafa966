import math
import statistics

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.models.config import ModelConfig
from asyncrl.replay.conversations import Conversation, join
from tests.language import naive_log_probs, shaken


def conversation(seed, reward, tool=2, **fields):
    random = np.random.default_rng(seed)
    first, second = random.integers(1, 5, 2)
    turn = [-1] * 3 + [0] * first + [-1] * tool + [1] * second
    tokens, log_prob = random.integers(19, size=len(turn)), -random.uniform(1.5, 5, len(turn))
    return Conversation(list(tokens), list(log_prob), turn, [None] * 2, [], reward, **fields)


def batch_of(*rewards, **options):
    groups = [
        [conversation(10 * i + j, x, **options) for j, x in enumerate(group)]
        for i, group in enumerate(rewards)
    ]
    return join(groups, [0] * len(groups))


class Watched(asyncrl.GRPO):
    def prepare(self, model, batch):
        self.advantage = super().prepare(model, batch).advantage
        return batch

    def process_gradients(self, model, gradients):
        self.gradients = [x.clone() for x in gradients]


@pytest.fixture
def learner(tiny):
    def make(**config):
        torch.manual_seed(0)
        model = shaken(asyncrl.LanguageModel(ModelConfig(pretrained=tiny, lora_rank=2)), 0)
        return Watched(model, {"lr": 0, "group_size": 4} | config)

    return make


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 1000])
def test_the_loss_and_its_gradient_match_a_naive_sum_over_own_tokens(learner, micro_batch_tokens):
    rewards = [[0, 1, 1, 0.5], [-3, 2, 0, 0]]
    grpo, batch = learner(kl_coef=0.1, micro_batch_tokens=micro_batch_tokens), batch_of(*rewards)
    model, terms, ratios = grpo.modules["default"], [], []
    for i, j in np.ndindex(2, 4):
        group, tokens = rewards[i], torch.tensor(batch.tokens[i, j])[None]
        advantage = (group[j] - statistics.fmean(group)) / (statistics.pstdev(group) + 1e-4)
        now = naive_log_probs(model.network, tokens)[0]
        with model._outside["adapted"].disable_adapter(), torch.no_grad():
            before = naive_log_probs(model.network, tokens)[0]
        for t in np.flatnonzero(batch.turn[i, j] >= 0):
            ratios.append(ratio := (now[t] - batch.log_prob[i, j, t]).exp())
            gain = min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
            gain = max(gain, 3 * advantage) if advantage < 0 else gain
            terms.append(-gain + 0.1 * ((before[t] - now[t]).exp() - (before[t] - now[t]) - 1))
    assert min(ratios) < 0.8 < 3 < max(ratios)
    naive = sum(terms) / len(terms)
    wanted = torch.autograd.grad(naive, [x for x in model.parameters() if x.requires_grad])
    metrics = grpo.update(batch)
    assert (metrics["loss"], metrics["tokens"]) == (pytest.approx(naive.item(), 1e-4), len(terms))
    torch.testing.assert_close(grpo.gradients, list(wanted), atol=1e-5, rtol=1e-3)


def test_longer_tool_output_changes_no_loss(learner):
    losses = []
    for tool in (1, 40):
        grpo, batch = learner(), batch_of([0, 1, 1, 0.5], tool=tool)
        rows = batch.map(torch.as_tensor).rows()  # At lag 0, so every ratio is 1.
        batch.log_prob = grpo.modules["default"].log_probs(rows).detach().numpy()[None]
        losses.append(grpo.update(batch)["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert abs(losses[0]) > 0.01


@pytest.mark.parametrize("reward", [0, 0.1, -1e6 / 3])
def test_equal_rewards_give_no_advantage_and_no_nan(learner, reward):
    grpo = learner(group_size=2)
    metrics = grpo.update(batch_of([reward] * 7))
    assert not grpo.advantage.any()
    assert not any(x.any() for x in grpo.gradients)
    assert all(map(math.isfinite, metrics.values()))
    assert metrics["equal_groups"] == 1


def test_a_failed_episode_ranks_last_and_an_episode_with_no_reply_has_no_rank(learner):
    grpo = learner(normalize_advantage=False)
    played = [conversation(0, -4), conversation(1, -1), conversation(2, 0, failed=True)]
    grpo.update(join([[*played, Conversation()], [Conversation()] * 4], [0, 0]))
    assert grpo.advantage.tolist() == [[-1, 2, -1, 0], [0] * 4]


def overflowed(seed, reward):
    return conversation(seed, reward, failed=True, out_of_room=True)


@pytest.mark.parametrize(
    ("finished", "full", "ranked"),
    [
        ([-1, -1], [0, 0], [0, 0, -1, -1]),
        ([0, 0.25], [3, 2], [0, 0.25, -0.25, -1.25]),
        ([0, 1], [-5, -7], [0, 1, -5, -7]),
        ([], [1, 2, 3, 6], [1, 2, 3, 6]),
    ],
    ids=["below equals", "below by the range", "already below", "alone"],
)
def test_episodes_that_overflow_rank_below_the_rest_and_in_their_own_order(
    learner, finished, full, ranked
):
    grpo = learner(normalize_advantage=False)
    group = [conversation(0, x) for x in finished] + [overflowed(1, x) for x in full]
    grpo.update(join([group], [0]))
    assert grpo.advantage[0].tolist() == pytest.approx(np.subtract(ranked, np.mean(ranked)))


def test_an_overflow_can_keep_its_reward_for_tasks_where_lasting_is_the_aim(learner):
    grpo = learner(normalize_advantage=False, overflow_last=False)
    grpo.update(join([[conversation(0, 1), overflowed(1, 5)]], [0]))
    assert grpo.advantage.tolist() == [[-2, 2]]


def test_a_batch_with_no_reply_at_all_changes_nothing(learner):
    grpo = learner(lr=1)
    before = grpo.get_weights()
    assert grpo.update(join([[Conversation()] * 4], [0]))["tokens"] == 0
    torch.testing.assert_close(grpo.get_weights(), before)


def test_logits_are_held_for_one_micro_batch_at_a_time(learner):
    grpo, alive, most = learner(micro_batch_tokens=100), [], []

    def made(module, inputs, logits):
        alive.append(logits.shape[:2].numel())
        most.append(sum(alive))
        if logits.requires_grad:
            logits.register_hook(lambda _: alive.clear())

    grpo.modules["default"].network.lm_head.register_forward_hook(made)
    batch = batch_of(*[range(8)] * 4, tool=30)
    grpo.update(batch)
    assert max(most) <= 2 * (4 + 7)  # Two rows fit, and only their replies' places get logits.
    assert sum(most) >= batch.valid.sum()


def with_calls(reward, *seeds):
    episode = Conversation(reward=reward, weight=1 / len(seeds))
    for call in (conversation(seed, 0) for seed in seeds):
        episode.add_sequence(call.tokens, call.log_prob, call.turn, [])
    return episode


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_an_episode_with_more_calls_weighs_no_more(learner, micro_batch_tokens):
    gradients = []
    for calls in (1, 3):
        grpo = learner(kl_coef=0.1, micro_batch_tokens=micro_batch_tokens)
        metrics = grpo.update(join([[with_calls(1, *[0] * calls), with_calls(0, 1)]], [0]))
        assert grpo.advantage[0].tolist() == pytest.approx([1, -1], abs=1e-3)
        gradients.append([x * metrics["tokens"] for x in grpo.gradients])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_log_probabilities_of_a_row_with_several_sequences_are_refused(learner):
    rows = join([[with_calls(1, 0, 1)]], [0]).map(torch.as_tensor).rows()
    with pytest.raises(ValueError, match="several sequences"):
        learner().modules["default"].log_probs(rows)
