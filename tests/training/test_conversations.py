"""What a conversation holds, and how it is ranked, whatever its env and its Loop do."""

import pytest
import torch

import asyncrl
from asyncrl.models.config import ModelConfig
from asyncrl.policy.language import LanguagePolicy
from tests.language import SPECIAL, Lookup
from tests.language_runs import Recorder, rows, train_fixture  # noqa: F401

USER, ASSISTANT = SPECIAL.index("<user>"), SPECIAL.index("<assistant>")


def say(role, content):
    return {"role": role, "content": content}


RULES, TASK, REPLY = say("system", "w"), say("user", "a"), say("assistant", "?")
OUTPUT, OPENING, SUMMARY = say("tool", "x"), say("assistant", "y"), say("user", "z")


@pytest.fixture(scope="module")
def model(tiny):
    return asyncrl.LanguageModel(ModelConfig(pretrained=tiny))


def converse(model, observations):
    policy = LanguagePolicy(model, asyncrl.GRPO.Config(max_reply_tokens=1))
    for obs in observations:
        policy.act(obs)
    return policy._tokens


@pytest.mark.parametrize(
    "observations",
    [
        [[RULES, TASK], [RULES, SUMMARY]],
        [[TASK], [say("system", "z"), TASK]],
        [[TASK], [TASK, SUMMARY]],
        [[TASK], [TASK, OUTPUT]],
        [[TASK], [TASK, REPLY, OUTPUT], [SUMMARY]],
        [[TASK], [TASK, REPLY, OUTPUT], [say("system", "z")]],
        [[TASK], [TASK, REPLY, OUTPUT], [TASK, say("assistant", "z"), OUTPUT, REPLY, OUTPUT]],
        [[TASK, REPLY, TASK], [TASK, say("assistant", "z"), TASK, REPLY, OUTPUT]],
    ],
)
def test_a_history_that_is_replaced_is_refused(model, observations):
    converse(model, observations[:-1])
    with pytest.raises(ValueError, match=r"can only grow.* summary"):
        converse(model, observations)


@pytest.mark.parametrize(
    ("whole", "new"),
    [
        ([[TASK], [TASK, REPLY, OUTPUT], [OUTPUT], "a"], [[TASK], [OUTPUT], [OUTPUT], [TASK]]),
        ([[TASK], [TASK, REPLY, RULES]], [[TASK], [RULES]]),
        ([[TASK, OPENING], [TASK, REPLY, OUTPUT]], [[TASK, OPENING], [OUTPUT]]),
        ([[TASK, OPENING], [TASK, OPENING, REPLY, OUTPUT]], [[TASK, OPENING], [OUTPUT]]),
        ([[TASK], [TASK, REPLY, OUTPUT, OPENING]], [[TASK], [OUTPUT, OPENING]]),
    ],
)
def test_the_whole_history_and_only_its_new_messages_give_the_same_tokens(model, whole, new):
    assert converse(model, whole) == converse(model, new)


class Summarises(Lookup):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return [RULES, TASK], {}

    def step(self, reply):
        return [RULES, SUMMARY], *super().step(reply)[1:]


def test_training_refuses_an_env_that_summarises(train):
    with pytest.raises(asyncrl.PartFailed, match="can only grow"):
        train(env=Summarises)


def test_an_opening_is_part_of_the_replys_turn_and_is_not_trained_on(train):
    run = train(env=lambda: asyncrl.prompt_env([[TASK, OPENING]], lambda _, reply: len(reply)))
    for batch in Recorder.batches:
        assert (batch.valid == (torch.arange(6) == 5).numpy()).all()
        assert (batch.tokens[..., 3] == ASSISTANT).all()
    _, answer = rows(run, "conversations.jsonl")[0]["messages"]
    assert answer["content"].startswith("y")


class LooksAhead(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            await self.agent.act(step._replace(obs="ene"))
            await self.agent.act(step)
            await self.agent.act(step._replace(obs="ene"))
            reply = await self.agent.act(step)
            step = await self.step(reply)
            await self.agent.observe(reply, step := step._replace(reward=1))
        await self.agent.act(step._replace(obs="ene"))
        await self.agent.act(step._replace(obs="ene"))
        await self.agent.act(step._replace(obs="e" * 300))


def test_an_act_that_nothing_observed_follows_from_leaves_no_trace(train):
    run = train(loop=LooksAhead, stop={"steps": 32})
    assert run.summary["env_steps"] == 2 * run.summary["episodes"]
    for batch in Recorder.batches:
        assert batch.tokens.shape[-1] <= 11
        assert (batch.valid.sum(-1) == 2).all()
        assert (batch.reward == 2).all()
        assert not batch.failed.any()


class Stalls(Lookup):
    """Half of all replies are wrong, for -1. The others get more text than there is room for."""

    def step(self, reply):
        answers = sum(reply.encode()) % 2 == 0
        return "w" * 300, -float(answers), answers, False, {}


class Ranks(Recorder):
    def prepare(self, model, batch):
        batch = super().prepare(model, batch)
        for reward, advantage in zip(batch.reward, batch.advantage, strict=True):
            if reward.min() < reward.max():
                self.log("overflow_lead", advantage[reward == 0][0] - advantage[reward < 0][0])
        return batch


def test_the_model_learns_to_answer_wrongly_sooner_than_to_overflow(train):
    run = train(Ranks, env=Stalls, algo={"batch_size": 32}, stop={"steps": 320})
    leads = [x["learner/overflow_lead"] for x in rows(run) if "learner/overflow_lead" in x]
    assert max(leads) < 0
    first, *_, last = (batch.reward == 0 for batch in Recorder.batches)
    assert last.mean() < 0.15 < first.mean()
    assert all((x.failed == (x.reward == 0)).all() for x in Recorder.batches)


def some_too_long():
    return asyncrl.prompt_env(["a", "w" * 300 + "xyz"], lambda item, reply: -1)


def test_a_prompt_with_no_room_for_a_reply_is_named_and_has_no_score(train, capsys):
    run = train(env=some_too_long)
    assert run.summary["return_mean"] == -1
    assert any(row.get("loop/long_prompts") for row in rows(run))
    assert capsys.readouterr().err.count("wwxyz' has 306 tokens") == 1
    result = asyncrl.evaluate(run.dir, episodes=12)
    assert result["returns"] == [-1] * 12
    assert result["metrics"]["long_prompts"] > 0
    assert "wwxyz' has 306 tokens" in capsys.readouterr().err
    with pytest.raises(asyncrl.PartFailed, match="prompts in a row left no room"):
        asyncrl.evaluate(run.dir, episodes=1, algo={"max_tokens": 3})
