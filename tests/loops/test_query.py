"""`agent.query`: a Loop asks the model anything, and nothing is stored."""

import asyncio
from typing import ClassVar

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import PartFailed
from tests.games import Turns
from tests.probes import Counter, Recorder, trained

CARTPOLE = "CartPole-v1"


class Knowing(asyncrl.ActorCritic):
    passes: ClassVar[list] = []

    def act(self, inputs, deterministic):
        return super().act(inputs, deterministic) | {"value": self.value(inputs)}

    def double(self, inputs):
        self.passes.append(len(inputs.x))
        return {"twice": 2 * inputs.x, "pair": (inputs.x.sum(-1), inputs.x > 0)}

    def dream(self, inputs):
        return self.value(inputs) + torch.randn(len(inputs.obs))

    def total(self, inputs):
        return inputs.obs.sum()

    def _secret(self, inputs):
        return inputs.obs


class Asking(Recorder):
    Model = Knowing


class Planning(asyncrl.Loop):
    """Asks a varying number of questions at each step, and passes the answers on as reward."""

    def __init__(self, method="value", weight=1):
        self.method, self.weight = method, weight

    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            nearby = [step.obs + 0.1 * i for i in range(self.np_random.integers(1, 6))]
            values = await asyncio.gather(
                *(self.agent.query(self.method, {"obs": x}) for x in nearby)
            )
            action = await self.agent.act(step)
            step = await self.step(action)
            shaped = step._replace(reward=step.reward + self.weight * float(sum(values)))
            await self.agent.observe(action, shaped, extras={"asked": values[0]})
            self.log("asked", values[0])


@pytest.mark.parametrize("inference", ["local", "server"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_an_answer_has_the_weights_and_the_memory_of_the_next_act(record, inference, recurrent):
    settings = {"inference": inference, "model": {"recurrent": recurrent}, "algo": {"lr": 0.05}}
    _, batches = record(Asking, env=CARTPOLE, loop=Planning, **settings)
    assert len(set(trained(batches, "version").tolist())) > 1
    for batch in batches:
        np.testing.assert_allclose(batch.extras["asked"], batch.extras["value"], atol=1e-5)


@pytest.mark.parametrize("inference", ["local", "server"])
@pytest.mark.parametrize("repeatable", [False, True])
def test_the_questions_of_all_loops_share_a_pass_and_each_gets_its_row(
    train, inference, repeatable
):
    asked = []

    class Doubling(asyncrl.Loop):
        async def run_episode(self):
            rows = [[self.index, i - 1.0] for i in range(3)]
            answers = await asyncio.gather(*(self.agent.query("double", {"x": x}) for x in rows))
            for row, answer in zip(rows, answers, strict=True):
                assert answer["twice"].dtype == np.float32
                assert answer["twice"].tolist() == [2 * x for x in row]
                assert answer["pair"][0] == sum(row)
            asked.extend(rows)
            await super().run_episode()

    Knowing.passes.clear()
    settings = {"inference": inference, "repeatable": repeatable, "actors": {"groups": 1}}
    train(Asking, env=Counter, loop=Doubling, **settings)
    assert len(asked) > 100 and len(Knowing.passes) <= len(asked) / 6


def test_questions_change_neither_the_actions_nor_the_training(train):
    settings = {"env": CARTPOLE, "model": {"recurrent": True}}
    plain = train(Asking, **settings)
    asking = train(Asking, loop={"_target_": Planning, "method": "dream", "weight": 0}, **settings)
    assert plain.summary["weights_digest"] == asking.summary["weights_digest"]


@pytest.mark.parametrize("method", ["value", "dream"])
def test_a_run_that_asks_repeats_on_any_layout(train, method):
    layouts = [
        {},
        {"actors": {"processes": 2, "loops": 2}},
        {"actors": {"processes": 4, "loops": 1}, "inference": "server"},
        {"actors": {"processes": 2, "loops": 2}, "inference": "server", "launcher": "local"},
    ]
    loop = {"_target_": Planning, "method": method}
    runs = [train(Asking, env=CARTPOLE, loop=loop, **layout) for layout in layouts]
    assert len({run.summary["weights_digest"] for run in runs}) == 1


def test_evaluation_answers_with_the_weights_that_it_scores(train):
    run = train(Asking, env=Counter, loop=Planning, eval={"every": 128, "episodes": 2})
    expected = np.mean(
        [
            asyncrl.load(run).model.value(asyncrl.Batch(obs=torch.tensor([[x]]))).item()
            for x in (0.0, 1.0, 2.0)
        ]
    )
    assert run.metrics[-1]["eval/asked"] == pytest.approx(expected, abs=1e-5)
    assert asyncrl.evaluate(run, 2)["metrics"]["asked"] == pytest.approx(expected, abs=1e-5)


def test_a_vector_loop_asks_with_a_row_for_each_env(record):
    class Vector(asyncrl.VectorLoop):
        async def run(self):
            step = await self.reset()
            while True:
                value = await self.agent.query("value", {"obs": step.obs})
                action = await self.agent.act(step)
                step = await self.step(action)
                await self.agent.observe(action, step, {"asked": value})
                step = await self.restart(step)

    _, batches = record(Asking, env={"id": CARTPOLE, "backend": "vector"}, loop=Vector)
    for batch in batches:
        np.testing.assert_allclose(batch.extras["asked"], batch.extras["value"], atol=1e-5)


def test_with_several_policies_a_question_names_one(train):
    class Comparing(asyncrl.MultiAgentLoop):
        async def run_episode(self):
            step = next(iter((await self.reset()).values()))
            with pytest.raises(ValueError, match="policy=None"):
                await self.agent.query("value", {"obs": step.obs})
            policies = {self.agent.policy_of(x) for x in self.env.possible_agents}
            values = [await self.agent.query("value", {"obs": step.obs}, x) for x in policies]
            self.log("distinct", len({float(x) for x in values}))
            await super().run_episode()

    run = train(env=Turns, loop=Comparing, policies="separate")
    assert run.metrics[-1]["loop/distinct"] == 2


@pytest.mark.parametrize("inference", ["local", "server"])
def test_a_bad_question_is_refused_by_name_and_spoils_no_other(train, inference):
    refusals = [
        ("act", {"obs": [0.0]}, "Use agent.act"),
        ("_secret", {"obs": [0.0]}, "is not one"),
        ("zero_grad", {"obs": [0.0]}, "is not one"),
        ("make_encoder", {"obs": [0.0]}, "is not one"),
        ("valeu", {"obs": [0.0]}, "Did you mean value"),
        ("value", [0.0], "by name"),
        ("value", {"obs": "text"}, "numbers and arrays"),
        ("value", {"x": [0.0]}, "no 'obs'"),
        ("total", {"obs": [0.0]}, "one row per observation"),
        ("forward", {"obs": [0.0]}, "is no tensor"),
    ]

    class Clumsy(asyncrl.Loop):
        async def run_episode(self):
            for method, inputs, message in refusals:
                questions = (method, inputs), ("double", {"x": [1]})
                asked = (self.agent.query(*question) for question in questions)
                error, answer = await asyncio.gather(*asked, return_exceptions=True)
                assert message in str(error) and answer["twice"] == 2
            await super().run_episode()

    assert train(Asking, env=Counter, loop=Clumsy, inference=inference, stop={"steps": 32})


def test_an_uncaught_error_of_the_method_ends_the_run(train):
    with pytest.raises(PartFailed, match=r"Knowing\.total must give one row"):
        train(Asking, env=Counter, loop={"_target_": Planning, "method": "total"})
