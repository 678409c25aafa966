import asyncio
import random
import time

import gymnasium
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.config.overrides import merge
from asyncrl.replay.schedule import Schedule
from asyncrl.runs import checkpoints, digests
from asyncrl.runs.checkpoints import Checkpoints
from tests.games import Turns
from tests.probes import AsyncCounter, Counter, Pixels


class Dozing(gymnasium.Wrapper):
    def __init__(self, name):
        super().__init__(gymnasium.make(name, max_episode_steps=11))
        self.clock = random.SystemRandom()

    def step(self, action):
        if self.clock.random() < 0.05:
            time.sleep(0.01 * self.clock.random())
        return super().step(action)


def dozing(name):
    return {"factory": Dozing, "kwargs": {"name": name}}


class Unsteady(asyncrl.Loop):
    """Its Loops fall out of step with each other."""

    async def step(self, action):
        await asyncio.sleep(0.002 * (random.SystemRandom().random() < 0.1))
        return await super().step(action)


class OwnDraws(asyncrl.ActorCritic):
    def act(self, inputs, deterministic):
        policy = torch.distributions.Categorical(logits=self(inputs).policy.log_probs)
        return {"action": (action := policy.sample()), "log_prob": policy.log_prob(action)}


class WithOwnDraws(asyncrl.PPO):
    Model = OwnDraws


CARTPOLE, PENDULUM = {"env": dozing("CartPole-v1")}, {"env": dozing("Pendulum-v1")}
STOCHASTIC = {"eval": {"every": 128, "episodes": 5, "deterministic": False}}
WIDE = {"algo": {"batch_size": 128}}
CASES = {
    "ppo": ("ppo", CARTPOLE | STOCHASTIC | {"algo": {"batch_size": 192, "minibatch_size": 64}}),
    "impala": ("impala", CARTPOLE),
    "dqn": ("dqn", CARTPOLE | {"algo": {"epsilon_steps": 50}, "replay": {"prefetch": 3}}),
    "sac": ("sac", PENDULUM | {"algo": {"updates_per_step": 0.25, "noise": "ou"}}),
    "own model and Loop": (WithOwnDraws, CARTPOLE | {"loop": Unsteady}),
    "recurrent": ("ppo", CARTPOLE | {"model": {"recurrent": True}, "loop": Unsteady}),
    "turns": ("ppo", {"env": Turns}),
    "agents with replay": ("dqn", {"env": {"id": "mpe/simple_tag-v4", "backend": "pettingzoo"}}),
    "envpool": ("ppo", {"env": {"id": "CartPole-v1", "backend": "envpool"}} | WIDE | STOCHASTIC),
    "vector": (
        "dqn",
        {
            "env": {"id": "Acrobot-v1", "backend": "vector", "max_steps": 9},
            "algo": {"train_every": 64},
        },
    ),
    "images": ("ppo", {"env": Pixels, "learners": {"threads": 2}} | WIDE),
    "servers": ("dqn", CARTPOLE | {"inference": "server", "replay": {"server": True}}),
}
QUICK = "ppo", "dqn", "own model and Loop", "turns", "envpool"


@pytest.fixture
def outcome(train, replay_train):
    def run(case, processes, **more):
        algo, settings = CASES[case]
        layout = {"actors": {"processes": processes or 1, "loops": 16 // (processes or 1)}}
        layout |= {"launcher": "local" if processes else "inline", "stop": {"steps": 640}}
        trainer = replay_train if algo in ("dqn", "sac") else train
        done = trainer(algo, **merge(settings, layout | more))
        assert done.summary["repeatable"] and done.summary["updates"]
        # An evaluation goes into whichever row is written next, or into one of its own.
        evaluated = [row for row in done.metrics if "eval/env_steps" in row]
        curve = (
            sorted({(row["env_steps"], row["return_mean"]) for row in done.metrics}, key=repr),
            [(row["eval/env_steps"], row["eval/return_mean"]) for row in evaluated],
        )
        return digests.read(done.dir), curve, done.summary["best_eval_return"], done

    return run


def check_same(first, *others):
    for other in others:
        assert other[:3] == first[:3]
        policy = next(
            iter(checkpoints.read(Checkpoints(first[3].dir).find())["learner"]["modules"])
        )
        weights = (asyncrl.load(x[3], policy=policy).model.state_dict() for x in (first, other))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_one_seed_gives_the_same_run_inline_and_on_four_processes(outcome, case):
    check_same(outcome(case, 0), outcome(case, 4))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "impala", "dqn", "sac"])
def test_one_seed_gives_the_same_run_on_one_and_two_processes_and_another_does_not(outcome, case):
    check_same(first := outcome(case, 0), outcome(case, 1), outcome(case, 2))
    assert not {*outcome(case, 0, seed=1)[0].values()} & {*first[0].values()}


@pytest.mark.slow
def test_compiled_runs_repeat_too(outcome):
    check_same(*(outcome("impala", processes, compile=True) for processes in (0, 2)))


def test_envs_of_several_blocks_repeat(train):
    layouts = {"loops": 72}, {"processes": 3, "loops": 24}
    settings = {"env": "CartPole-v1", "algo": {"batch_size": 576}, "stop": {"steps": 1500}}
    assert len({train(actors=x, **settings).summary["weights_digest"] for x in layouts}) == 1


@pytest.mark.parametrize(("loops", "lag"), [(2, 1), (4, 1), (8, 3), (16, 4)])
def test_an_on_policy_run_has_no_more_lag_than_its_envs_need(train, loops, lag):
    algo = {"max_lag": 4, "rollout": 8, "batch_size": 32}
    run = train("impala", env=Counter, algo=algo, actors={"loops": loops}, stop={"steps": 512})
    assert max(row["policy_lag_max"] for row in run.metrics) == lag


@given(loops=st.integers(1, 40), per_batch=st.integers(1, 40), max_lag=st.integers(0, 6))
def test_a_schedule_keeps_the_lag_and_lets_actors_run_ahead(loops, per_batch, max_lag):
    schedule = Schedule(loops, per_batch, max_lag, 7)
    for number in range(20 * per_batch):
        batch, version = 7 + number // per_batch, schedule.version(number)
        assert batch - max_lag <= version <= max(batch - bool(max_lag), 7)
        assert all(schedule.oldest_in_use(now) <= version for now in range(7, batch + 1))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "is repeatable."),
        ({"env": AsyncCounter}, "not repeatable: its envs are async"),
        ({"env": AsyncCounter, "repeatable": True}, "is repeatable."),
        ({"env": {"factory": Counter, "threads": True}}, "its envs are threaded"),
        ({"repeatable": False}, "not repeatable: repeatable=false"),
    ],
)
def test_a_run_says_whether_it_is_repeatable(settings, said, capsys, tmp_path):
    usual = {"env": Counter, "launcher": "inline", "stop": {"steps": 1}, "run": {"dir": tmp_path}}
    run = asyncrl.train("ppo", **usual | settings)
    assert said in capsys.readouterr().out
    assert run.summary["repeatable"] == (said == "is repeatable.")
    assert len(run.summary["weights_digest"]) == 16


def test_a_resumed_run_does_not_promise_to_repeat(train, capsys):
    run = train(env=Counter, stop={"steps": 1})
    capsys.readouterr()
    asyncrl.resume(run.dir, stop={"steps": run.summary["env_steps"] + 1})
    said = capsys.readouterr().out
    assert "will differ from a run that was never stopped" in said and "is repeatable" not in said


def test_no_machine_can_join_a_repeatable_run(train):
    with pytest.raises(asyncrl.ConfigError, match="no machine can join"):
        train(env=Counter, repeatable=True, launcher="local", network={"listen": True})


class Drifting(asyncrl.PPO):
    class Config(asyncrl.PPO.Config):
        after: int = 99

    def loss(self, model, batch):
        return super().loss(model, batch) * (self.updates < self.config.after)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"actors": {"processes": 2, "loops": 2}}, "Weights: they match"),
        ({"algo": {"after": 2}}, "They part at update 3."),
        ({"seed": 1}, "They part at update 0."),
        ({"stop": {"steps": 64}}, "agree up to update 2,"),
    ],
)
def test_a_rerun_says_where_the_weights_part(train, capsys, tmp_path, changes, said):
    asyncrl.rerun(train(Drifting, env="CartPole-v1"), run={"dir": tmp_path / "again"}, **changes)
    assert said in capsys.readouterr().out
