"""Envs that take and return tensors."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode

import asyncrl
from asyncrl.runs import checkpoints
from tests.probes import transitions


class Counters:
    """Row i counts to 2 + i % 2, in one tensor that it keeps writing to."""

    single_observation_space = Box(0, 9, (1,))
    single_action_space = Discrete(2)
    closed = 0

    def __init__(self, num_envs, mode="SameStep", final=True, fault=None):
        self.num_envs, self.final, self.fault = num_envs, final, fault
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.ends = 2 + torch.arange(num_envs) % 2

    def reset(self, *, seed=None):
        self.t = torch.zeros(self.num_envs, 1)
        return self.t, {}

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.shape == (self.num_envs,)
        self.t += 1
        self.t[self.t[:, 0] > self.ends] = 0
        done, info = self.t[:, 0] == self.ends, {}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            info = {"final_obs": self.t.clone()} if self.final else {}
            self.t[done] = 0
        obs = {"nan": self.t * torch.nan, "shape": self.t[:, 0]}.get(self.fault, self.t)
        return obs, torch.ones(self.num_envs), torch.zeros_like(done), done, info

    def close(self):
        Counters.closed += 1


def counters(**kwargs):
    return {"factory": Counters, "kwargs": kwargs}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_the_learner_steps_it_and_gets_its_transitions_as_tensors(record, mode, recurrent):
    Counters.closed = 0
    settings = {"model": {"recurrent": recurrent}, "algo": {"batch_size": 64}}
    run, batches = record(env=counters(mode=mode), **settings)
    assert Counters.closed == 2
    assert all(isinstance(x, torch.Tensor) for _, x in asyncrl.data.leaves(batches[0]))
    found = transitions([batch.map(torch.Tensor.numpy) for batch in batches])
    assert set(found) == {(0, 1, 0, 0), (1, 2, 0, 0), (1, 2, 0, 1), (2, 3, 0, 1)}
    assert len(found) == run.summary["env_steps"]
    assert 2 < run.summary["return_mean"] == run.summary["length_mean"] < 3
    assert all(row["learner/approx_kl"] < 1e-10 for row in run.metrics)
    assert sorted(asyncrl.evaluate(run, 4)["returns"]) == [2, 2, 3, 3]


def test_with_no_final_observation_it_bootstraps_from_the_one_before(record):
    _, batches = record(env=counters(final=False))
    found = transitions([batch.map(torch.Tensor.numpy) for batch in batches])
    assert {x[:2] for x in found if x[3]} == {(1, 1), (2, 2)}


def test_it_repeats_and_resumes(train):
    inline, apart = (train(env=counters(), launcher=x) for x in ("inline", "local"))
    assert inline.summary["weights_digest"] == apart.summary["weights_digest"]
    assert asyncrl.resume(inline, stop={"steps": 256}, quiet=True).summary["env_steps"] == 256


def replaying(base=asyncrl.DQN):
    rows = []

    class Replaying(base):
        def update(self, batch, *args):
            assert all(
                isinstance(batch[key], torch.Tensor) for key in ("obs", "action", "next_obs")
            )
            rows.append(batch.map(np.asarray).rows())
            return super().update(batch, *args)

    return Replaying, lambda: asyncrl.Batch(asyncrl.data.concatenate(rows))


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_keeps_tensors_and_gives_transitions_of_several_steps(
    replay_train, mode, prioritized
):
    algorithm, rows = replaying()
    settings = {"algo": {"n_step": 2, "gamma": 1}, "stop": {"steps": 320}}
    replay = {"capacity": 70, "prioritized": prioritized}
    run = replay_train(algorithm, env=counters(mode=mode), replay=replay, **settings)
    batch, ends = rows(), 2 + rows().env % 2
    assert (batch.next_obs[:, 0] == batch.obs[:, 0] + batch.reward).all()
    assert (batch.truncated == (batch.next_obs[:, 0] == ends)).all()
    assert (batch.reward == np.minimum(2, ends - batch.obs[:, 0])).mean() > 0.9
    assert 2 < run.summary["return_mean"] < 3


def test_recurrent_replay_stays_tensors(replay_train):
    algorithm, rows = replaying()
    settings = {"model": {"recurrent": True}, "replay": {"sampler": {"length": 3, "burn_in": 0}}}
    replay_train(algorithm, env=counters(), algo={"updates_per_step": 0.1}, **settings)
    batch = rows()
    assert (batch.state.any(-1) == (batch.obs[:, 0] > 0)).all()


def test_saved_replay_goes_from_tensors_to_arrays_and_back(replay_train, capsys):
    algorithm, rows = replaying()
    settings = {
        "algo": {"n_step": 3, "gamma": 1, "updates_per_step": 0.25},
        "replay": {"capacity": 300},
    }
    run = replay_train("dqn", env=counters(), **settings)
    asyncrl.resume(run, stop={"steps": 256}, replay={"server": True})
    assert "go through numpy and actors, because of replay.server" in capsys.readouterr().out
    asyncrl.resume(
        run,
        stop={"steps": 320},
        replay={"server": False},
        quiet=True,
        **{"algo._target_": algorithm},
    )
    batch = rows()
    assert {0, 8, 16} <= set(batch.version.tolist())
    assert (batch.next_obs[:, 0] == batch.obs[:, 0] + batch.reward).all()
    assert (batch.next_obs[:, 0] == 2 + batch.env % 2).mean() > 0.8


class Shaping(asyncrl.VectorLoop):
    """It would fail on arrays."""

    def __init__(self):
        self.steps = 0

    async def run(self):
        step = await self.reset()
        while True:
            value = await self.agent.query("value", {"obs": step.obs})
            action = await self.agent.act(step)
            seen, step = step.obs.clone(), await self.step(action.clone())
            bonus = await self.services["bonus"].size()
            shaped = step._replace(reward=step.reward.add(bonus * seen[:, 0]))
            await self.agent.observe(action, shaped, {"seen": seen, "value": value.float()})
            self.log("ends", self.env.ends.float())
            self.steps += 1
            step = await self.restart(step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Bonus(asyncrl.Remote):
    @asyncrl.remote
    def size(self):
        return 10


@pytest.mark.parametrize("processes", [1, 2])
def test_a_users_loop_gets_tensors_in_the_learner_in_actors_and_in_evaluation(record, processes):
    settings = {"services": {"bonus": Bonus}, "actors": {"processes": processes, "groups": 1}}
    run, batches = record(env=counters(), loop=Shaping, eval={"every": 128}, **settings)
    for batch in batches:
        assert isinstance(batch.obs, torch.Tensor) == (processes == 1)
        assert (batch.extras["seen"] == batch.obs).all()
        assert (batch.reward == 1 + 10 * batch.obs[..., 0]).all()
    assert 2 < run.summary["return_mean"] < 3 and 2 < run.summary["best_eval_return"] < 3
    assert run.metrics[0]["loop/ends"] == 2.5
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find())["loops"]
    assert saved[0]["steps"] >= 256 / 4 / processes


class Choosing(asyncrl.VectorLoop):
    def __init__(self, how, action=1):
        self.how, self.action = how, action

    async def run(self):
        step = await self.reset()
        while True:
            own = torch.full_like(step.reward, self.action).long()
            if self.how == "store":
                await self.agent.store(step, own, step := await self.step(own))
            else:
                action = (await self.agent.act(step)).copy_(own)
                await self.agent.observe(action, step := await self.step(action))
            step = await self.restart(step)


@pytest.mark.parametrize("how", ["store", "overwrite"])
def test_a_loops_own_actions_are_stored_off_policy_and_refused_on_policy(replay_train, train, how):
    algorithm, rows = replaying()
    replay_train(
        algorithm, env=counters(), loop={"_target_": Choosing, "how": how}, algo={"n_step": 1}
    )
    assert rows().action.all() and (rows().next_obs == rows().obs + 1).all()
    with pytest.raises(asyncrl.PartFailed, match="on-policy algorithm cannot learn"):
        train(env=counters(), loop={"_target_": Choosing, "how": how})
    with pytest.raises(asyncrl.PartFailed, match="not in the space"):
        replay_train("dqn", env=counters(), loop={"_target_": Choosing, "how": how, "action": 2})


@pytest.mark.parametrize(("fault", "message"), [("nan", "NaN"), ("shape", r"obs has shape \(4,\)")])
def test_what_does_not_fit_its_space_ends_the_run(train, fault, message):
    with pytest.raises(asyncrl.PartFailed, match=message):
        train(env=counters(fault=fault, mode="NextStep"))


@pytest.mark.parametrize("name", ["ppo", "impala", "pqn"])
def test_groups_and_masks_hold(train, name):
    class Masking(Counters):
        single_observation_space = Dict(policy=Box(0, 9, (1,)), other=gymnasium.spaces.Text(3))

        def reset(self, *, seed=None):
            return self.shown(super().reset()[0])

        def step(self, action):
            assert (action == self.t[:, 0] % 2).all()
            obs, *rest, _ = super().step(action)
            obs, info = self.shown(obs)
            return obs, *rest, info

        def shown(self, t):
            return {"policy": t, "other": t}, {"action_mask": torch.arange(2) == t % 2}

    run = train(name, env=Masking, model={"actor_keys": ["policy"]})
    info = {"action_mask": np.array([0, 1])}
    assert asyncrl.load(run).act({"policy": [1]}, info=info) == 1


def test_its_wrappers_are_saved_and_resumed(train):
    class CountingWrapper:
        def __init__(self, num_envs):
            self.env, self.steps = Counters(num_envs), 0

        def __getattr__(self, name):
            return getattr(self.env, name)

        def step(self, action):
            self.steps += 1
            return self.env.step(action)

    run = asyncrl.resume(train(env=CountingWrapper), stop={"steps": 256}, quiet=True)
    assert asyncrl.make_env(run).env.steps == 256 / 4
