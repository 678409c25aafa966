import gymnasium
import minari
import numpy as np
import pytest

import asyncrl
from asyncrl import ConfigError
from tests.probes import Counter, Masked, Match, vector


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


@pytest.fixture
def clone(tmp_path):
    def run(dataset, steps=40_000, **settings):
        algo = {"dataset": dataset, "lr": 0.01, "lr_schedule": "linear"}
        settings = {"launcher": "inline", "run": {"dir": tmp_path / "clone"}} | settings
        return asyncrl.train("bc", algo=algo, stop={"steps": steps}, quiet=True, **settings)

    return run


def demonstrate(name, env, expert, episodes=30):
    """A dataset that asyncrl had no part in."""
    buffers = []
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        after, reward, *_ = env.step(action := expert(obs))
        steps = {"rewards": [float(reward)], "terminations": [True], "truncations": [False]}
        buffer = minari.data_collector.EpisodeBuffer
        buffers.append(
            buffer(observations=np.array([obs, after]), actions=np.array([action]), **steps)
        )
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.warns(UserWarning):
        return minari.create_dataset_from_buffers(name, buffers, **spaces)


@pytest.mark.parametrize(("continuous", "learners"), [(False, 1), (True, 2)])
def test_a_clone_acts_as_its_expert_and_can_start_ppo(clone, train, continuous, learners):
    def expert(obs):
        return 5 + 3 * obs if continuous else 5 + int(obs[0] > 0)

    demonstrate("match/expert-v0", Match(continuous), expert)
    env = {"factory": Match, "kwargs": {"continuous": continuous}}
    run = clone("match/expert-v0", env=env, learners={"count": learners})
    assert run.summary["best_eval_return"] > 0.97
    asyncrl.resume(run, stop={"steps": 45_000}, quiet=True)
    assert run.summary["updates"] == 11 * 16
    carried_on = train(env=env, init_from=run.dir, algo={"lr": 1e-5})
    assert asyncrl.evaluate(carried_on)["return_mean"] > 0.9
    if continuous:
        assert asyncrl.load(run).model.policy_head.heads[0].log_std.item() == -0.5


def test_a_recording_is_what_the_env_gave_and_minari_reads_it(train):
    class Hasty(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            for _ in range(2):
                action = await self.agent.act(step)
                step = await self.step(action)
                step.obs[:] = 0
                await self.agent.observe(action, step._replace(reward=5.0))

    run = train(env={"factory": Counter, "reward_scale": 0.1}, loop=Hasty)
    assert asyncrl.record(run, "counter/hasty-v0", 20)["returns"] == [2] * 20
    dataset = minari.load_dataset("counter/hasty-v0")
    assert dataset.total_episodes == 20
    for episode in dataset:
        assert episode.observations.ravel().tolist() == [0, 1, 2]
        assert (episode.rewards.tolist(), episode.truncations.tolist()) == ([1, 1], [False, True])
    with pytest.raises(ConfigError, match="never overwritten"):
        asyncrl.record(run, "counter/hasty-v0")


@pytest.mark.parametrize("where", ["obs", "info"])
def test_masks_are_recorded_and_obeyed(train, clone, where):
    env = {"factory": Masked, "kwargs": {"where": where, "multi": True}}
    result = asyncrl.record(train(env=env), "masked-v0", deterministic=False)
    policy, played = asyncrl.load(clone(result["folder"], 1, env=env)), Masked(where, True)
    for seed in range(10):
        obs, info = played.reset(seed=seed)
        played.step(policy.act(obs, info=info))


def test_the_commands_record_and_clone(shell, tmp_path, train):
    shell.env["MINARI_DATASETS_PATH"] = str(tmp_path / "datasets")
    run = train(env="CartPole-v1")
    assert "Wrote" in shell("asyncrl", "record", run.dir, "cartpole/x-v0", "--episodes", 3).stdout
    assert isinstance(minari.load_dataset("cartpole/x-v0").recover_environment(), gymnasium.Env)
    words = "algo=bc env=cartpole algo.dataset=cartpole/x-v0 stop.steps=5000"
    assert "Best evaluation" in shell("asyncrl", "train", *words.split()).stdout


def test_what_does_not_fit_is_refused_by_name(clone, train, tmp_path):
    demonstrate("match/expert-v0", Match(), lambda obs: 5)
    for dataset, settings, message in [
        ("match/expert-v0", {"env": "CartPole-v1"}, "observation space Box.*but CartPole-v1 has"),
        ("match/expert-v0", {"env": lambda: Match(True)}, r"action space Discrete\(2, start=5\)"),
        ("match/expret-v0", {"env": Match}, "no Minari dataset.*Did you mean match/expert-v0"),
        (None, {"env": Match}, "Set algo.dataset"),
        ("match/expert-v0", {"env": Match, "model": {"recurrent": True}}, "recurrent=false"),
    ]:
        with pytest.raises(ConfigError, match=message):
            clone(dataset, **settings)
    assert not (tmp_path / "clone").exists()
    with pytest.raises(ConfigError, match=r"Add env\.backend=gymnasium"):
        asyncrl.record(train(env=vector(Counter)), "counter-v0")
    with pytest.raises(ConfigError, match="not a Minari id"):
        asyncrl.record(train(env=Counter), "../up")
