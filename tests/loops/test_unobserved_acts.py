"""An `act` that is never observed leaves no trace in what is trained on."""

import numpy as np
import pytest

import asyncrl
from asyncrl import PartFailed, Step
from tests.games import Comings, Turns
from tests.probes import MODES, Counter, Masked, Recorder, replayed, trained, transitions, vector

LONG = {"factory": Counter, "kwargs": {"length": 11}}


def imagined(step):
    return step._replace(obs=np.full_like(step.obs, 99))


class Looking(asyncrl.Loop):
    """It looks ahead before a `share` of its acts, and in evaluation it may not observe."""

    def __init__(self, share=1.0, always_observes=True):
        self.share, self.always_observes = share, always_observes

    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            if self.np_random.random() < self.share:
                await self.agent.act(imagined(step))
            action = await self.agent.act(step)
            step = await self.step(action)
            if self.training or self.always_observes:
                await self.agent.observe(action, step)


class LookingVector(asyncrl.VectorLoop):
    async def run(self):
        step = await self.reset()
        while True:
            await self.agent.act(imagined(step))
            action = await self.agent.act(step)
            step = await self.step(action)
            await self.agent.observe(action, step)
            step = await self.restart(step)


class LookingAtAll(asyncrl.MultiAgentLoop):
    """It imagines a step of every agent, also of those whose turn it is not."""

    async def run_episode(self):
        steps = await self.reset()
        like = Step(np.full(2, 99, np.float32), 0.0, False, False, next(iter(steps.values())).info)
        while not steps.done:
            await self.agent.act(dict.fromkeys(self.env.possible_agents, like))
            actions = await self.agent.act(steps)
            steps = await self.step(actions)
            await self.agent.observe(actions, steps)


KINDS = {
    "single": (LONG, Looking),
    "now and then": (LONG, {"_target_": Looking, "share": 0.2}),
    **{mode: (vector(Counter, mode, length=11), LookingVector) for mode in MODES},
    "parallel": (Comings, LookingAtAll),
    "turns": (Turns, LookingAtAll),
}


def rows_of(batches, *fields):
    columns = [trained(batches, x) for x in fields]
    return {tuple(np.hstack(row).tolist()) for row in zip(*columns, strict=True)}


@pytest.mark.parametrize("rollout", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_on_policy_steps_and_memory_are_as_if_nobody_had_looked_ahead(record, kind, rollout):
    class Steady(Recorder):
        class Model(asyncrl.ActorCritic):
            def act(self, inputs, deterministic):
                return super().act(inputs, True)

    env, loop = KINDS[kind]
    model, algo = {"recurrent": True, "normalize_obs": False}, {"lr": 0, "rollout": rollout}
    each = [record(Steady, env=env, loop=x, model=model, algo=algo)[1] for x in (loop, None)]
    fields = "obs", "next_obs", "reward", "terminated", "truncated", "state", "next_state"
    looking, plain = (rows_of(batches, *fields) for batches in each)
    assert looking == plain


@pytest.mark.parametrize("kind", KINDS)
def test_replay_holds_only_the_envs_observations_and_step_counts(replay_train, kind):
    (env, loop), (algorithm, rows) = KINDS[kind], replayed("dqn")
    replay_train(algorithm, env=env, loop=loop, algo={"n_step": 1})
    batch = rows()
    assert max(batch.obs.max(), batch.next_obs.max()) <= 11
    assert (batch.episode_step <= batch.obs[:, -1]).all()


def test_a_look_ahead_does_not_give_the_step_before_its_mask(record):
    class OtherMask(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            while not step.done:
                await self.agent.act(step._replace(info={"action_mask": np.ones(5)}))
                action = await self.agent.act(step)
                step = await self.step(action)
                await self.agent.observe(action, step)

    batches = record(env=Masked, loop=OtherMask)[1]
    assert trained(batches, "next_action_mask")[~trained(batches, "truncated")].sum(1).max() <= 3


@pytest.mark.parametrize("always_observes", [True, False])
def test_memory_in_evaluation_moves_once_for_each_step(train, always_observes):
    class Counting(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            outputs = super().act(inputs, deterministic)
            real = inputs.obs[:, 0] < 99
            assert (inputs.state[real, 0] == inputs.obs[real, 0]).all()
            return outputs | {"next_state": inputs.state + 1}

    algorithm = type("Counted", (asyncrl.PPO,), {"Model": Counting})
    loop = {"_target_": Looking, "always_observes": always_observes}
    run = train(algorithm, env=LONG, loop=loop, model={"recurrent": True}, eval={"every": 128})
    assert run.summary["best_eval_return"] == 11


def test_an_observation_that_is_changed_only_for_act_is_the_next_obs_throughout(record):
    class Doubling(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            while not step.done:
                action = await self.agent.act(step._replace(obs=2 * step.obs))
                step = await self.step(action)
                await self.agent.observe(action, step)

    steps = transitions(record(env=LONG, loop=Doubling)[1])
    assert {after - obs for obs, after, _, truncated in steps if not truncated} == {2}


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_episode_whose_end_is_not_observed_does_not_lead_into_the_next(record, mode):
    class Forgetful(asyncrl.VectorLoop):
        async def run(self):
            step = await self.reset()
            while True:
                action = await self.agent.act(step)
                step = await self.step(action)
                if not step.done.any():
                    await self.agent.observe(action, step)
                step = await self.restart(step)

    steps = transitions(record(env=vector(Counter, mode), loop=Forgetful)[1])
    assert {step[:2] for step in steps} == {(0, 1), (1, 2)} and (1, 2, False, True) in steps


async def play_and_look_before_observing(loop):
    action = await loop.agent.act(first := await loop.reset())
    step = await loop.step(action)
    await loop.agent.act(first)
    await loop.agent.observe(action, step)


@pytest.mark.parametrize(
    ("env", "base", "method"),
    [
        (Counter, asyncrl.Loop, "run_episode"),
        (vector(Counter), asyncrl.VectorLoop, "run"),
        (Comings, asyncrl.MultiAgentLoop, "run_episode"),
    ],
)
def test_an_act_between_a_step_and_its_observe_is_refused(replay_train, env, base, method):
    loop = type("Late", (base,), {method: play_and_look_before_observing})
    with pytest.raises(PartFailed, match=r"Call agent\.observe before the next agent\.act"):
        replay_train("dqn", env=env, loop=loop)


def test_looking_ahead_after_the_act_that_is_played_is_refused(replay_train):
    class LooksLate(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            while not step.done:
                action = await self.agent.act(step)
                await self.agent.act(imagined(step))
                step = await self.step(action)
                await self.agent.observe(action, step)

    with pytest.raises(asyncrl.PartFailed, match="look ahead before the act that you play"):
        replay_train("dqn", env="CartPole-v1", loop=LooksLate)
