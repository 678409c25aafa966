"""The off-policy algorithms, on envs whose right answers are known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.models.config import ModelConfig
from asyncrl.policy.export import export_policy
from tests.probes import (
    MODES,
    Constant,
    Counter,
    Masked,
    Match,
    Sampled,
    continuous,
    replayed,
    vector,
)

NAMES = ["dqn", "ddpg", "td3", "sac", "redq", "tqc", "crossq", "xqc"]


def suited(name, env):
    return env if name == "dqn" else continuous(env)


def without_entropy(name):
    return {"temperature": 0, "learn_temperature": False} if name in NAMES[3:] else {}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("ending", "n_step", "normalize", "value"),
    [("truncated", 1, False, 10), ("truncated", 3, True, 10), ("terminated", 1, False, 1 / 0.28)],
)
@pytest.mark.slow
def test_a_time_limit_is_not_an_ending(replay_train, name, ending, n_step, normalize, value):
    algo = {"gamma": 0.9, "lr": 0.02, "lr_schedule": "linear", "tau": 0.3, "target_every": 1}
    algo |= {"n_step": n_step, "normalize_reward": normalize, "loss": "l2", "batch_size": 256}
    if name == "xqc":  # Rewards that are not scaled need atoms that reach their returns.
        algo |= {"value_limit": 12, "atoms": 25}
    run = replay_train(
        name,
        env={"factory": suited(name, Constant), "kwargs": {"length": 5, "ending": ending}},
        algo=algo | without_entropy(name),
        model={"normalize_obs": False},
        replay={"prioritized": False},
        stop={"steps": 1000 if name in ("crossq", "xqc") else 500},  # Batch norm lags.
    )
    assert asyncrl.load(run).value([1.0]) == pytest.approx(value, abs=0.5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("lr", "learns"), [(1e-2, True), (0, False)])
def test_the_policy_learns_to_follow_the_observation(replay_train, name, lr, learns):
    entropy = {"temperature": 0.05} if name in NAMES[3:] else {}
    run = replay_train(
        name,
        env={"factory": Match, "kwargs": {"continuous": name != "dqn"}},
        algo={"lr": lr, "lr_schedule": "linear", "learning_starts": 200} | entropy,
        model={"hidden": [32]},
        seed=1,
        stop={"steps": 700 if learns else 250},
    )
    assert (asyncrl.evaluate(run, 20)["return_mean"] > 0.8) == learns


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", MODES)
def test_only_real_transitions_of_a_vector_env_are_replayed(replay_train, name, mode):
    algorithm, rows = replayed(name)
    replay_train(algorithm, env=vector(suited(name, Counter), mode), algo={"n_step": 2})
    batch = rows()
    found = zip(batch.obs[:, 0], batch.next_obs[:, 0], batch.reward.round(2), strict=True)
    whole = {(0, 2, np.float32(1.99)), (1, 3, np.float32(1.99)), (2, 3, 1)}
    assert whole <= set(found) <= whole | {(0, 1, 1), (1, 2, 1)}
    assert (batch.discount > 0.98).all()


@pytest.mark.parametrize("name", NAMES)
def test_float64_vectors_and_uint8_images_train_and_keep_their_dtypes(replay_train, name, tmp_path):
    observed = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8), vector=spaces.Box(-1, 1, (2,), np.float64)
    )
    acted = spaces.Discrete(3, start=2) if name == "dqn" else spaces.Box(3, 9, (2, 1), np.float64)
    algorithm, rows = replayed(name)
    run = replay_train(
        algorithm,
        env={"factory": lambda: Sampled(observed, acted), "max_steps": 5},
        algo={"updates_per_step": 0.1},
        replay={"capacity": 100, "save": True},
        inference="server",
        stop={"steps": 64},
    )
    assert {key: x.dtype for key, x in rows().obs.items()} == {"image": "u1", "vector": "f8"}
    assert (run.dir / "replay.npz").stat().st_size < 100 * 1.25 * 36 * 36 * 3 + 20_000
    policy, obs = asyncrl.load(run), observed.sample()
    assert all(acted.contains(policy.act(obs, each)) for each in (True, False))
    assert np.isfinite(policy.value(obs))
    if name in ("dqn", "sac"):
        export_policy(policy, tmp_path / "policy.pt2")
        exported = torch.export.load(tmp_path / "policy.pt2").module()
        action = exported({key: torch.tensor(x[None]) for key, x in obs.items()})
        assert action[0].numpy() == pytest.approx(policy.act(obs), abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_an_action_space_that_does_not_fit_is_refused_by_name(replay_train, name, tmp_path):
    box = spaces.Box(-1, 1, (2,))
    others = [spaces.MultiDiscrete([2, 3]), spaces.Dict(a=box), spaces.Box(0, np.inf, (1,))]
    for space in [box if name == "dqn" else spaces.Discrete(3), *others]:
        with pytest.raises(
            asyncrl.ConfigError, match=rf"{name} needs a .* has {type(space).__name__}.*Use"
        ):
            replay_train(name, env=lambda space=space: Sampled(box, space))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_mask_on_continuous_actions_is_refused(replay_train, name):
    class Masking(continuous(Constant)):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": [1, 0]}

    with pytest.raises(asyncrl.PartFailed, match="action_mask needs a Discrete"):
        replay_train(name, env=Masking)


class CutOff(Masked):
    """Its final observation has a real mask."""

    def show(self):
        t, self.t = self.t, 0
        obs, info = super().show()
        self.t = t
        self.mask[:] = np.arange(5) >= t
        return obs | {"t": t}, info


@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("env", [Masked, CutOff])
def test_dqn_obeys_masks_while_exploring_and_replays_the_next_ones(replay_train, env, where, mode):
    algorithm, rows = replayed("dqn")
    settings = vector(env, mode, where=where) if mode else lambda: env(where)
    run = replay_train(algorithm, env=settings, algo={"n_step": 1, "epsilon": 0.5, "rollout": 2})
    batch = rows()
    assert np.isfinite(run.metrics[-1]["learner/loss"])
    assert batch.action_mask[np.arange(len(batch.action)), batch.action].all()
    if env is CutOff:
        assert (batch.next_action_mask == (np.arange(5) >= batch.next_obs["t"][:, None])).all()
    else:
        assert batch.next_action_mask[batch.truncated].all()
    assert asyncrl.evaluate(run, 3, deterministic=False)["lengths"] == [3] * 3
    obs, info = env(where).reset(seed=0)
    assert np.isfinite(asyncrl.load(run).value(obs, info=info))


@pytest.mark.parametrize("name", ["ddpg", "sac"])
def test_an_action_can_be_one_bare_number(replay_train, name):
    env = type("Dial", (Counter,), {"action_space": spaces.Box(-1, 1, ())})
    assert replay_train(name, env=env).summary["updates"]


def test_a_target_network_has_no_dropout():
    config = asyncrl.DQN.Config()
    model = asyncrl.DQN.Model(
        Counter.observation_space, Counter.action_space, ModelConfig(), config
    )
    assert not asyncrl.DQN(model, config).target.training and model.training
