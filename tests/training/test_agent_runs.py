"""Runs whose Loops give an address to an agent, or score whole groups."""

import asyncio
import contextlib
import itertools
import socket
import subprocess
import sys
import threading
from typing import ClassVar
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

import asyncrl
from asyncrl.training.report import from_failures
from tests.agents import CALL, make_speller, say
from tests.hybrids import make_hybrid
from tests.language_runs import Recorder, rows, train_fixture  # noqa: F401

SHORT = {"batch_size": 4, "group_size": 2, "max_reply_tokens": 6, "max_lag": 0, "temperature": 1.5}


def letters():
    return asyncrl.prompt_env(["a", "b"], lambda item, reply: len(reply))


def client_of(url, kind=openai.AsyncOpenAI):
    return kind(base_url=url, api_key="unused", max_retries=0)


async def ask(url, *contents, **parameters):
    """The contents are the user's and the assistant's in turn."""
    messages = list(map(say, itertools.cycle(["user", "assistant"]), contents))
    async with client_of(url) as client:
        reply = await client.chat.completions.create(model="any", messages=messages, **parameters)
    return reply.choices[0].message.content


def ask_plainly(url, question):
    with client_of(url, openai.OpenAI) as client:
        stream = client.chat.completions.create(
            model="any", messages=[say("user", question)], stream=True
        )
        return "".join(x.choices[0].delta.content or "" for x in stream)


class Hosts(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        async with self.agent.endpoint() as url:
            answer = await self.answer(url, step.obs)
        await self.agent.observe(answer, await self.step(answer))

    async def answer(self, url, question):
        return await ask(url, question)


class Summarises(Hosts):
    shape = 4, 2  # Its calls and its sequences.

    async def answer(self, url, question):
        first = await ask(url, question)
        summary = await ask(url, question, first, "w")
        return await ask(url, f"x{summary}", await ask(url, f"x{summary}"), "y")


class Branches(Hosts):
    shape = 3, 2

    async def answer(self, url, question):
        first = await ask(url, question)
        return await ask(url, question, first, "w") + await ask(url, question, first, "x")


class AtOnce(Hosts):
    shape = 3, 2

    async def answer(self, url, question):
        one, other = await asyncio.gather(ask(url, question), ask(url, "z"))
        return await ask(url, question, one, f"y{other}")


class ActsToo(Hosts):
    shape = 2, 2

    async def run_episode(self):
        plan = await self.agent.act(await self.reset())
        async with self.agent.endpoint() as url:
            answer = await asyncio.to_thread(ask_plainly, url, plan)
            await self.agent.observe(answer, await self.step(answer), {"mark": 1})
            await ask(url, "unobserved")


class ActsInTheBlock(Hosts):
    async def run_episode(self):
        step = await self.reset()
        async with self.agent.endpoint() as url:
            answer = await ask(url, f"z{await self.agent.act(step)}")
        await self.agent.observe(f"{answer}w", await self.step(answer))


class Compares(Recorder):
    def objective(self, model, log_prob, batch):
        self.log("widest_gap", (log_prob - batch.log_prob)[batch.valid].abs().max())
        return super().objective(model, log_prob, batch)


@pytest.mark.parametrize("loop", [Summarises, Branches, AtOnce, ActsToo])
def test_the_learners_log_probabilities_are_the_servers(train, loop):
    calls, sequences = loop.shape
    run = train(Compares, env=letters, loop=loop, algo=SHORT, stop={"steps": 12 * calls})
    assert len(set((run.dir / "digests.txt").read_text().split()[1::2])) == 4
    assert max(row["learner/widest_gap"] for row in rows(run)) < 1e-4
    for batch, row in zip(Recorder.batches, rows(run), strict=False):
        assert (batch.sequence.max(-1) == sequences - 1).all()
        assert (batch.weight == np.float32(1 / calls)).all()
        assert all(set(x) == {-1, *range(calls)} for x in batch.rows().turn)
        assert row["learner/tokens"] == batch.valid.sum()
        if loop is ActsToo:
            assert (batch.extras["mark"] == [0, 1]).all()
        else:
            assert row["loop/reply_tokens"] * 4 == batch.valid.sum()
    assert len(rows(run, "conversations.jsonl")[0]["others"]) == sequences - 1


def test_an_observe_takes_any_action_if_a_call_came_after_the_act(train):
    train(env=letters, loop=ActsInTheBlock, algo=SHORT, stop={"steps": 8})
    assert all(set(x) == {-1, 0, 1} for x in Recorder.batches[0].rows().turn)


def test_evaluation_runs_the_same_agent_greedily(train):
    run = train(env=letters, loop=Branches, algo=SHORT, stop={"steps": 12})
    result = asyncrl.evaluate(run.dir, episodes=8)
    assert (result["metrics"]["calls"], result["metrics"]["agent_errors"]) == (3, 0)
    assert len(set(result["returns"])) <= 2


@pytest.mark.slow
def test_an_agent_trains_a_hybrid_model_on_two_learners_with_an_evaluator(train, tmp_path):
    settings = {"launcher": "local", "learners": {"count": 2}, "eval": {"every": 16, "episodes": 2}}
    model, stop = {"pretrained": make_hybrid(tmp_path, "lfm2")}, {"steps": 64}
    run = train(
        "grpo", env=letters, loop=Summarises, algo=SHORT, model=model, stop=stop, **settings
    )
    assert max(row.get("learner/log_prob_gap", 0) for row in rows(run)) < 1e-4
    assert {row["eval/calls"] for row in rows(run) if "eval/calls" in row} == {4}


class Misbehaves(Hosts):
    """Of the episodes of a process, the first few each go wrong in one way."""

    numbers: ClassVar = itertools.count()

    async def answer(self, url, question):
        number = next(self.numbers)
        reply = await ask(url, question)
        if number < 7:  # More than asyncio's own executor has threads on a small machine.
            await asyncio.to_thread(threading.Event().wait)
        if number == 7:
            try:
                await asyncio.Event().wait()
            finally:
                raise ProcessLookupError("Its clean-up has failed too.")
        if number == 8:
            raise KeyError("no such tool")
        if number == 9:
            await asyncio.to_thread(sys.exit, 1)
        if number == 10:
            parts = urlsplit(url)
            self.connection = socket.create_connection((parts.hostname, parts.port))
            head = f"POST {parts.path}/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9"
            self.connection.sendall(f"{head}\r\n\r\n".encode())
        if number == 11:
            await ask(url, "w" * 300)
        while number == 12:
            await ask(url, question)
        if number == 13:
            (task := asyncio.ensure_future(ask(url, question))).cancel()
            await task
        if number == 14:
            await asyncio.to_thread(next, iter([]))
        for _ in range({15: 1, 16: 2}.get(number, 0)):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        return reply + await asyncio.to_thread(ask_plainly, url, question)


@pytest.mark.slow
def test_an_agent_that_hangs_crashes_or_leaves_a_request_open_costs_only_its_episode(train):
    algo = SHORT | {"batch_size": 20, "tool_timeout": 15, "max_calls": 5}
    settings = {"launcher": "local", "actors": {"loops": 20}, "stop": {"steps": 65}}
    run = train("grpo", env=letters, loop=Misbehaves, algo=algo, **settings)
    assert (run.summary["status"], run.summary["restarts"]) == ("finished", 0)
    names = "timeouts", "agent_errors", "open_requests", "out_of_room"
    counts = [[round(row[f"loop/{name}"] * 20) for name in names] for row in rows(run)[:2]]
    assert counts == [[10, 4, 1, 2], [0] * 4]
    assert "KeyError: 'no such tool'" in (run.dir / "logs/actor-0.log").read_text()


class CrashesOnB(Hosts):
    async def answer(self, url, question):
        reply = await ask(url, question)
        if question == "b":
            raise TimeoutError("The agent's own.")
        return f"{reply}w"


def test_a_crash_fails_its_episode_and_scores_0_and_its_calls_are_trained_on(train, capsys):
    run = train(env=letters, loop=CrashesOnB, algo=SHORT, stop={"steps": 16})
    for batch in Recorder.batches:
        assert batch.valid.any(-1).all()
        assert (batch.failed == (batch.reward == 0)).all()
    assert 0 < np.mean([x.failed for x in Recorder.batches]) < 1
    assert capsys.readouterr().err.count("An agent raised TimeoutError") == 1
    result = asyncrl.evaluate(run.dir, episodes=8)
    assert 0 < result["returns"].count(0) == 8 * result["metrics"]["agent_errors"]
    said = (
        f" {12.5 * result['returns'].count(0):g}% of the episodes ended because the agent raised."
    )
    assert from_failures(result["metrics"]) == said


class IsTooCold(Hosts):
    async def answer(self, url, question):
        return await ask(url, question, temperature=0)


class Blocks(Hosts):
    async def answer(self, url, question):
        async def in_another_task():
            return ask_plainly(url, question)

        return await asyncio.create_task(in_another_task())


class BlocksOnAProcess(Hosts):
    async def answer(self, url, question):
        return self.wait_for(url)

    def wait_for(self, url):
        body = '{"messages": [{"role": "user", "content": "a"}]}'
        code = f"import httpx; httpx.post('{url}/chat/completions', content='{body}', timeout=99)"
        return str(subprocess.run([sys.executable, "-c", code]))


class OpensTooSoon(asyncrl.Loop):
    async def run_episode(self):
        async with self.agent.endpoint():
            await self.reset()


class ForgetsToObserve(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        async with self.agent.endpoint() as url:
            await self.step(await ask(url, step.obs))


class HidesAStep(Hosts):
    """The env is a tool, whose errors the agent catches."""

    async def answer(self, url, question):
        await self.step(await ask(url, question))
        reply = await ask(url, question)
        with contextlib.suppress(Exception):
            await self.agent.observe(reply, await self.step(reply))
        return reply


class StepsInTheBlock(Hosts):
    async def answer(self, url, question):
        await self.step(await ask(url, question))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (IsTooCold, r"100 agents in a row .* algo.temperature=1.5"),
        (Blocks, "waiting for its own address without an await"),
        pytest.param(BlocksOnAProcess, "without an await", marks=pytest.mark.slow),
        (OpensTooSoon, r"Call `await self.reset\(\)` before agent.endpoint"),
        (ForgetsToObserve, "its reward would be lost"),
        (HidesAStep, "its reward would be lost"),
    ],
)
def test_a_loop_that_could_never_train_ends_the_run(train, loop, message):
    with pytest.raises(asyncrl.PartFailed, match=message):
        train(env=letters, loop=loop, algo=SHORT | {"batch_size": 200}, actors={"loops": 2})


def test_an_envs_error_within_the_block_is_still_the_envs_fault(train):
    with pytest.raises(asyncrl.PartFailed, match="ZeroDivisionError"):
        train(env=lambda: asyncrl.prompt_env(["a"], lambda *_: 1 / 0), loop=StepsInTheBlock)


def test_a_first_prompt_that_is_too_long_is_neither_trained_on_nor_scored(train):
    def env():
        return asyncrl.prompt_env(["a", "w" * 300], lambda item, reply: -1)

    run = train(env=env, loop=Hosts, algo=SHORT, stop={"steps": 12})
    assert run.summary["return_mean"] == -1
    assert any(row["loop/long_prompts"] for row in rows(run))


def test_other_algorithms_have_no_address_and_no_groups():
    with pytest.raises(asyncrl.PartFailed, match="only for language models"):
        asyncrl.train("ppo", env="cartpole", loop=Hosts, launcher="inline", quiet=True)
    with pytest.raises(asyncrl.ConfigError, match="score_group is only for language models"):
        asyncrl.train("ppo", env="cartpole", loop=Ranks)


class UsesTheAgentsSDK(Hosts):
    async def answer(self, url, question):
        import agents

        @agents.function_tool
        def find(key: str) -> str:
            return "x"

        async with client_of(url) as client:
            model = agents.OpenAIChatCompletionsModel("any", client)
            agent = agents.Agent("finder", instructions="w", tools=[find], model=model)
            config = agents.RunConfig(tracing_disabled=True)
            return (await agents.Runner.run(agent, question, run_config=config)).final_output

    async def score_group(self, episodes):
        return [len(x.messages) == 5 for x in episodes]  # It has called the tool just once.


@pytest.mark.slow
def test_an_agent_of_another_framework_learns_to_call_its_tool(train, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    run = train(
        env=letters,
        loop=UsesTheAgentsSDK,
        model={"pretrained": make_speller(tmp_path, words=[CALL, *"wx"])},
        algo={"batch_size": 16, "group_size": 8, "max_lag": 0, "lr": 3e-3},
        actors={"loops": 16},
        stop={"steps": 480},
    )
    rewards = [batch.reward.mean() for batch in Recorder.batches]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:2]) + 0.25
    assert all((x.sequence <= 0).all() for x in Recorder.batches)
    assert max(row["learner/log_prob_gap"] for row in rows(run)) < 1e-4


class Ranks(asyncrl.Loop):
    async def score_group(self, episodes):
        for episode in episodes:
            assert episode.messages == [
                say("user", episodes[0].info["item"]),
                say("assistant", episode.action),
            ]
        return [sum(other.reward < x.reward for other in episodes) for x in episodes]


def test_a_judge_ranks_a_whole_group_even_with_one_loop(train):
    algo = {"max_reply_tokens": 4}
    run = train(env=letters, loop=Ranks, algo=algo, actors={"loops": 1}, stop={"steps": 16})
    for reward in (x for batch in Recorder.batches for x in batch.reward):
        assert (reward == (reward[:, None] > reward).sum(1)).all()
    assert any(batch.reward.any() for batch in Recorder.batches)
    assert run.summary["return_mean"] > rows(run)[-1]["loop/group_reward"]


@pytest.mark.parametrize("rewards", [None, [1], [1, 2, 3, float("nan")], dict.fromkeys(range(4))])
def test_a_judge_must_give_a_number_for_each_episode(train, rewards):
    class Errs(asyncrl.Loop):
        async def score_group(self, episodes):
            return rewards

    with pytest.raises(asyncrl.PartFailed, match="a finite number for each of its 4 episodes"):
        train(env=letters, loop=Errs)


class HangsOnce(asyncrl.Loop):
    numbers: ClassVar = itertools.count()

    async def score_group(self, episodes):
        if not next(self.numbers):
            await asyncio.Event().wait()
        return range(len(episodes))


@pytest.mark.slow
def test_a_judge_that_hangs_costs_its_group_and_is_counted(train):
    algo = {"tool_timeout": 3, "max_lag": 0}
    run = train(
        "grpo", env=letters, loop=HangsOnce, launcher="local", algo=algo, stop={"steps": 16}
    )
    for name in ("loop/unscored_groups", "learner/equal_groups"):
        assert [row[name] for row in rows(run)[:2]] == [0.5, 0]
