from collections import Counter

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import ConfigError, PartFailed
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override
from asyncrl.planning.check import check
from tests.games import STEPS, Comings, Opposites, Turns
from tests.probes import replayed, trained

ONE_LOOP = {"actors": {"loops": 1}}


def rows(batches):
    """Each step's agent, time, next time, reward and flags."""
    obs, next_obs, *rest = (
        trained(batches, x) for x in ("obs", "next_obs", "reward", "terminated", "truncated")
    )
    assert (obs[:, 0] == next_obs[:, 0]).all()
    return Counter(zip(*(x.tolist() for x in (*obs.T, next_obs[:, 1], *rest)), strict=True))


@pytest.mark.parametrize("rollout", range(1, 8))
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_agents_come_and_go_across_any_rollout(record, rollout, ending):
    algo = {"rollout": rollout, "batch_size": rollout, "max_lag": 0}
    env = {"factory": Comings, "kwargs": {"ending": ending}}
    run, batches = record(env=env, algo=algo, stop={"steps": 6 * rollout}, **ONE_LOOP)
    flags = [ending == "terminated", ending == "truncated"]
    expected = [
        (i, t - 1, t, 1, *(flag and t == steps[-1] for flag in flags))
        for i, steps in enumerate(STEPS.values())
        for t in steps
    ]
    assert len(expected) == 11
    assert rows(batches) == dict.fromkeys(expected, rollout)
    assert (run.summary["episodes"], run.summary["length_mean"]) == (rollout, 6)
    assert run.summary["return_mean"] == pytest.approx(11 / 3)


@pytest.mark.parametrize(("launcher", "inference"), [("inline", "local"), ("local", "server")])
def test_returns_are_reported_for_each_policy_also_after_a_resume(train, launcher, inference):
    run = train(env=Comings, policies="separate", launcher=launcher, inference=inference)
    asyncrl.resume(run, stop={"steps": 192}, eval={"every": 100}, quiet=True)
    for figures in (run.summary, run.metrics[-1], asyncrl.evaluate(run, 3)):
        assert [figures[f"return_mean/{name}"] for name in "ABC"] == [6, 3, 2]
    assert run.metrics[-1]["eval/return_mean/B"] == 3
    assert asyncrl.load(run, policy="C").act([2, 4]) in (0, 1)
    with pytest.raises(ConfigError, match=r"has the policies A, B, C\. Choose one"):
        asyncrl.load(run)


def test_an_agent_that_just_vanishes_is_truncated_at_its_last_observation(record):
    _, batches = record(env={"factory": Comings, "kwargs": {"ending": "silent"}})
    assert (1, 2, 2, 1, False, True) in rows(batches)


TURNS = {(0, 0, 2, 11), (0, 2, 4, 11), (0, 4, 5, 1), (1, 1, 3, 11), (1, 3, 5, 11)}


@pytest.mark.parametrize("rollout", [1, 2, 3, 5, 7])
def test_a_turn_earns_all_that_comes_before_the_agents_next(record, rollout):
    algo = {"rollout": rollout, "batch_size": rollout}
    run, batches = record(env=Turns, algo=algo, stop={"steps": 5 * rollout}, **ONE_LOOP)
    batches = [batch for batch in batches if batch]
    assert rows(batches) == {(*turn, turn[2] == 5, False): rollout for turn in TURNS}
    assert run.summary["return_mean"] == (23 + 32) / 2


@pytest.mark.parametrize(
    ("env", "last"),
    [(Comings, {(0, 1, 2, 1), (1, 1, 2, 1)}), (Turns, {(0, 0, 2, 11), (1, 1, 2, 1)})],
)
def test_a_step_limit_truncates_every_agent(record, env, last):
    _, batches = record(env={"factory": env, "max_steps": 2})
    assert {row[:4] for row in rows(batches) if row[5]} == last


def test_padding_changes_no_return_and_no_statistic(train):
    seen = []

    class Looking(asyncrl.PPO):
        def prepare(self, model, batch):
            batch = super().prepare(model, batch)
            seen.append(batch.where_valid((batch.obs, batch.returns)))
            return batch

        def values(self, model, batch):
            return 10 * batch.obs[..., 1], 10 * batch.next_obs[..., 1]

    algo = {"rollout": 5, "batch_size": 5, "gamma": 0.5, "gae_lambda": 1, "normalize_reward": False}
    run = train(Looking, env=Comings, algo=algo, stop={"steps": 5}, **ONE_LOOP)
    obs, returns = seen[0]
    assert returns[obs[:, 0] == 1].tolist() == [1.75, 1.5, 1]
    assert returns[obs[:, 0] == 2].tolist() == [1 + 0.5 * 50]
    assert asyncrl.load(run).model.preprocess.parts[0].moments.count == 5 + 3 + 1


@pytest.mark.parametrize("env", [Comings, Turns])
def test_a_recurrent_policy_is_replayed_with_the_state_that_it_acted_in(train, env):
    run = train(env=env, model={"recurrent": True}, algo={"lr": 0, "rollout": 4, "batch_size": 16})
    assert run.metrics[0]["learner/approx_kl"] == pytest.approx(0, abs=1e-9)
    run = train(env=env, model={"recurrent": True, "normalize_obs": False}, algo={"lr": 0})
    assert all(row["learner/approx_kl"] == pytest.approx(0, abs=1e-12) for row in run.metrics)


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn"])
def test_separate_policies_learn_their_own_tasks_and_a_frozen_one_does_not(
    train, replay_train, name
):
    run_with, steps = (replay_train, 300) if name == "dqn" else (train, 1500)
    settings = {"env": Opposites, "algo": {"lr": 0.01}, "stop": {"steps": steps}}
    first = run_with(name, policies="separate", **settings)
    assert asyncrl.evaluate(first, 20)["return_mean"] == 1
    copied = {"frozen": True, "init_from": first.dir, "init_policy": "left"}
    second = run_with(name, policies={"left": {}, "right": copied}, **settings)
    result = asyncrl.evaluate(second, 20)
    assert (result["return_mean/left"], result["return_mean/right"]) == (1, 0)
    own = {"right": {"init_from": first.dir, "init_policy": "right"}}
    assert asyncrl.evaluate(second, 20, policies=own)["return_mean"] == 1
    with pytest.raises(ConfigError, match="keeps the weights of right"):
        asyncrl.resume(second, policies=own)
    models = asyncrl.load(first, policy="left").model, asyncrl.load(second, policy="right").model
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_replay_links_an_agents_own_steps_across_fragments(replay_train):
    algorithm, sampled = replayed("dqn")
    algo = {"n_step": 3, "gamma": 1.0, "rollout": 3, "train_every": 12}
    replay_train(algorithm, env=Turns, algo=algo, replay={"prioritized": False})
    batch = sampled()
    found = set(zip(*batch.obs.T, batch.next_obs[:, 1], batch.reward, strict=True))
    longer = {(0, 0, 4, 22), (0, 0, 5, 23), (0, 2, 5, 12), (1, 1, 5, 22)}
    assert {(0, 0, 5, 23), (1, 1, 5, 22)} <= found <= TURNS | longer
    assert (batch.next_action_mask == (np.arange(3) != batch.next_obs[:, 1:] % 3)).all()


class Meddling(asyncrl.MultiAgentLoop):
    async def run_episode(self):
        steps = await self.reset()
        for _ in range(4):
            actions = dict.fromkeys(await self.agent.act(steps), np.array([0.25], np.float32))
            steps = await self.step(actions)
            extras = {agent: {"time": step.obs[1]} for agent, step in steps.items()}
            shaped = {agent: step._replace(reward=7) for agent, step in steps.items()}
            await self.agent.observe(actions, shaped, extras)


def test_a_loop_can_change_rewards_and_actions_add_extras_and_stop_early(train, replay_train):
    algorithm, sampled = replayed("sac")
    env = {"factory": Comings, "kwargs": {"continuous": True}}
    run = replay_train(algorithm, env=env, loop=Meddling, algo={"rollout": 8})
    batch = sampled()
    assert (batch.action == 0.25).all() and (batch.reward == 7).all()
    assert (batch.extras["time"] == batch.next_obs[:, 1]).all()
    assert run.summary["return_mean"] == pytest.approx((4 + 3 + 0) / 3)
    with pytest.raises(PartFailed, match="on-policy algorithm cannot learn from that"):
        train(env=env, loop=Meddling)


def test_stopping_early_cuts_each_agents_return(record):
    class Brief(asyncrl.MultiAgentLoop):
        async def run_episode(self):
            actions = await self.agent.act(await self.reset())
            await self.agent.observe(actions, await self.step(actions))

    _, batches = record(env=Comings, loop=Brief)
    assert all(batch.truncated[:-1].all() for batch in batches)


def test_agents_share_a_policy_where_their_spaces_agree(train):
    run = train(env={"id": "mpe/simple_tag-v4", "backend": "pettingzoo"})
    assert [key for key in run.summary if "/" in key] == [
        "return_mean/adversary",
        "return_mean/agent",
    ]


@pytest.mark.parametrize("name", ["mpe2.simple_spread_v4", "classic/connect_four-v3"])
def test_real_envs_train_are_checked_and_are_filmed(train, name, tmp_path):
    env = {"id": name, "backend": "pettingzoo"}
    run = train(env=env)
    asyncrl.evaluate(run, 1, video=tmp_path / "game.gif", eval={"max_steps": 3})
    assert (tmp_path / "game.gif").stat().st_size > 1000
    verdict = check(Composer().compose([Override("env", env)]), steps=100)
    assert not verdict.breaches and not verdict.warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"main": {"agents": ["A"]}}}, "B, C of .*Comings have no policy"),
        ({"policies": {"main": {"agents": ["*", "Z"]}}}, "no agent is named Z. The env has A, B"),
        ({"policies": {"main": {"agents": "*", "frozen": True}}}, "nothing to train"),
        ({"policies": {"main": {"agent": "*"}}}, r"Unknown key policies\.main\.agent\b"),
        ({"policies": {"A": {"frozen": True}}}, "B, C of .*Comings have no policy"),
        ({"policies": "seperate"}, "Did you mean separate"),
        ({"loop": asyncrl.Loop}, "must be an asyncrl.MultiAgentLoop"),
        ({"env": "CartPole-v1", "policies": "separate"}, "CartPole-v1 has one"),
        ({"env": "CartPole-v1", "loop": Meddling}, "needs a PettingZoo env"),
        (
            {"env": {"id": "classic/tiktaktoe-v3", "backend": "pettingzoo"}},
            "Did you mean classic/tic",
        ),
        (
            {"env": {"id": "mpe/simple_tag-v4", "backend": "pettingzoo"}, "policies": "shared"},
            "cannot play both adversary_0.*and agent_0",
        ),
    ],
)
def test_bad_settings_are_refused_by_name(train, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(**{"env": Comings} | settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan", "at step 1: for A, reward is nan"), ("stranger", "agent 'D' has no policy")],
)
def test_an_envs_fault_names_the_agent(train, fault, message):
    with pytest.raises(PartFailed, match=message):
        train(env={"factory": Comings, "kwargs": {"fault": fault}})


def test_an_action_for_an_absent_agent_is_refused(train):
    class Eager(asyncrl.MultiAgentLoop):
        async def run_episode(self):
            await self.step(await self.agent.act(await self.reset()) | {"C": 0})

    with pytest.raises(PartFailed, match=r"an action for each of \['A', 'B'\], and for no other"):
        train(env=Comings, loop=Eager)


def test_dropping_an_agents_last_step_is_warned_of(train):
    class Choosy(asyncrl.MultiAgentLoop):
        async def run_episode(self):
            steps = await self.reset()
            while not steps.done:
                steps = await self.step(actions := await self.agent.act(steps))
                await self.agent.observe(actions, {k: x for k, x in steps.items() if not x.done})

    with pytest.warns(UserWarning, match="last step never reached"):
        train(env=Turns, loop=Choosy)


def test_a_frozen_policy_obeys_a_mask_in_info_once_loaded(train):
    run = train(env=Turns, policies={"x": {}, "o": {"frozen": True}})
    policy = asyncrl.load(run, policy="o")
    for legal in range(3):
        assert policy.act([1, 1], info={"action_mask": np.arange(3) == legal}) == legal
    with pytest.raises(ValueError, match="needs its action mask"):
        policy.act([1, 1])


class Endless(Turns):
    def step(self, action):
        super().step(action)
        self.t %= 4
        self.show_masks()


@pytest.mark.parametrize("max_lag", [0, 1])
@pytest.mark.parametrize("env", [Turns, Endless])
def test_no_move_of_a_turn_based_game_is_older_than_the_lag_allows(record, env, max_lag):
    run, batches = record(env=env, algo={"max_lag": max_lag}, stop={"steps": 1500})
    lags = [number - batch.version.min() for number, batch in enumerate(batches)]
    assert max(lags) == max(row["policy_lag_max"] for row in run.metrics) == max_lag
    moves, steps = len(trained(batches, "reward")), run.summary["env_steps"]
    assert moves == steps if env is Turns else 0.98 * steps < moves < steps
    assert env is Endless or steps / len(batches) == pytest.approx(32, abs=1)


class Duel(Opposites):
    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, {"left": int(rewards["left"]), "right": -int(rewards["left"])}, *rest


def test_the_score_of_a_zero_sum_game_is_that_of_the_policy_that_is_trained(train):
    policies, stop = {"left": {}, "right": {"frozen": True}}, {"score": 0.9, "steps": 5000}
    run = train(env=Duel, policies=policies, algo={"lr": 0.01}, stop=stop, eval={"every": 1000})
    assert run.summary["stopped_by"] == "stop.score" and run.summary["best_eval_return"] == 1
    assert run.summary["return_mean"] == run.summary["return_mean/left"]
