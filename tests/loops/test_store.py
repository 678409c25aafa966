"""A Loop chooses its own actions and levels."""

import itertools

import numpy as np
import pytest

import asyncrl
from asyncrl import PartFailed
from tests.games import Turns
from tests.probes import Counter, Masked, continuous, replayed


class Deciding(asyncrl.Loop):
    """Plays a whole episode with no model, and then stores it with its length as the outcome."""

    async def run_episode(self):
        step, moves = await self.reset(), []
        for t in range(self.np_random.integers(1, 13)):
            moves.append((step, t % 2, step := await self.step(t % 2)))
        for move in moves:
            await self.agent.store(*move, extras={"left": len(moves) - move[0].obs[0]})


@pytest.mark.parametrize("repeatable", [False, True])
def test_each_step_gets_its_own_action_and_its_episodes_outcome(replay_train, repeatable):
    algorithm, rows = replayed("dqn")

    class Mute(algorithm.Model):
        def act(self, inputs, deterministic):
            raise AssertionError("No forward pass is needed.")

    algorithm.Model = Mute
    env = {"factory": Counter, "kwargs": {"length": 99}}
    settings = {
        "algo": {"n_step": 20, "gamma": 1},
        "repeatable": repeatable,
        "stop": {"steps": 320},
    }
    run = replay_train(algorithm, env=env, loop=Deciding, **settings)
    batch = rows()
    assert (batch.action == batch.obs[:, 0] % 2).all() and 1 < run.summary["return_mean"] < 12
    assert (batch.next_obs[:, 0] - batch.obs[:, 0] == batch.reward).all()
    # A transition stops at its episode's end, or at the newest step that replay has.
    assert (batch.reward <= batch.extras["left"]).all()
    assert (batch.truncated == (batch.reward == batch.extras["left"])).mean() > 0.8


class Imagining(asyncrl.Loop):
    """After each real step it stores one that never happened."""

    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            before, step = step, await self.step(action)
            await self.agent.observe(action, step)
            dream = before._replace(obs=before.obs + 100)
            await self.agent.store(dream, [0.5], dream._replace(obs=dream.obs + 7, reward=7.0))


@pytest.mark.parametrize("rollout", [1, 3, 4])
def test_steps_that_do_not_follow_on_keep_their_own_next_obs(replay_train, rollout):
    algorithm, rows = replayed("td3")
    settings = {"algo": {"rollout": rollout, "n_step": 3, "updates_per_step": 0.25}}
    replay_train(algorithm, env=continuous(Counter), loop=Imagining, **settings)
    batch = rows()
    imagined = batch.obs[:, 0] >= 100
    assert 0.3 < imagined.mean() < 0.7 and (batch.action[imagined] == 0.5).all()
    assert (batch.reward == np.where(imagined, 7, 1)).all()
    assert ((batch.next_obs - batch.obs)[:, 0] == batch.reward).all()


def test_a_vector_loop_stores_a_row_for_each_env(replay_train):
    class Pushing(asyncrl.VectorLoop):
        async def run(self):
            step = await self.reset()
            while True:
                action = (step.obs[:, 2] > 0).astype(int)
                after = await self.step(action)
                await self.agent.store(step, action, after)
                step = await self.restart(after)

    algorithm, rows = replayed("dqn")
    env = {"id": "CartPole-v1", "backend": "vector"}
    replay_train(
        algorithm,
        env=env,
        loop=Pushing,
        stop={"steps": 400},
        algo={"updates_per_step": 0.1, "n_step": 1},
    )
    batch = rows()
    assert (batch.action == (batch.obs[:, 2] > 0)).all() and batch.terminated.any()
    np.testing.assert_allclose(
        batch.next_obs[:, 0], batch.obs[:, 0] + 0.02 * batch.obs[:, 1], atol=1e-6
    )


class Storing(asyncrl.Loop):
    def __init__(self, actions):
        self.actions = itertools.cycle(actions)

    async def run_episode(self):
        step = await self.reset()
        action = await self.agent.act(step)
        await self.agent.store(step, next(self.actions), await self.step(action))


@pytest.mark.parametrize(
    ("settings", "actions", "message"),
    [
        ({"env": Counter}, [2], r"given 2, which is not in Discrete\(2\)"),
        ({"env": Masked}, [1, 2, 3], "action_mask forbids"),
        ({"env": Counter, "model": {"recurrent": True}}, [0], "memory would miss"),
    ],
)
def test_what_cannot_be_stored_is_refused(replay_train, settings, actions, message):
    with pytest.raises(PartFailed, match=message):
        replay_train("dqn", loop={"_target_": Storing, "actions": actions}, **settings)


def test_an_on_policy_algorithm_refuses_it(train):
    with pytest.raises(PartFailed, match="on-policy algorithm cannot learn"):
        train(env=Counter, loop={"_target_": Storing, "actions": [0]})


def test_it_does_not_mix_with_steps_that_have_further_outputs_of_the_model(replay_train):
    class Telling(asyncrl.DQN):
        class Model(asyncrl.DQN.Model):
            def act(self, inputs, deterministic):
                return super().act(inputs, deterministic) | {"seen": inputs.obs}

    with pytest.raises(PartFailed, match="the model's output 'seen'"):
        replay_train(Telling, env=Counter, loop={"_target_": Storing, "actions": [0]})


def test_a_seed_and_options_choose_the_level(train):
    resets = []

    def noting(env):
        class Noting(env):
            def reset(self, seed=None, options=None):
                resets.append((seed, options))
                return super().reset(seed=seed, options=options)

        return Noting

    for env, base in (Counter, asyncrl.Loop), (Turns, asyncrl.MultiAgentLoop):

        class Choosing(base):
            def reset(self, base=base):
                return base.reset(self, seed=np.int64(self.index), options={"hard": True})

        resets.clear()
        train(env=noting(env), loop=Choosing)
        chosen = [x for x in resets if x[1]]
        assert len(chosen) > 8 and {(type(x), x) for x, _ in chosen} == {(int, x) for x in range(4)}


def test_a_vector_loop_can_seed_its_envs_unless_they_are_an_envpool(record):
    class Seeding(asyncrl.VectorLoop):
        async def reset(self):
            return await super().reset(seed=3, options={"low": 0.04, "high": 0.05})

    env = {"id": "CartPole-v1", "backend": "vector"}
    first, second = (record(env=env, loop=Seeding, seed=x)[1][0].obs[0] for x in range(2))
    assert (first == second).all() and (first >= 0.04).all()
    with pytest.raises(PartFailed, match="envpool takes no seed"):
        record(env=env | {"backend": "envpool"}, loop=Seeding)
