import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

import asyncrl
from asyncrl.data import leaves, stack, take
from tests.policy.random_policies import EVERY_KIND, FORCE, IMAGE, VECTOR, random_policy
from tests.probes import MODES, Masked

OBS = np.float32([6, 7, 8])


def rows_of(space, count):
    return stack([space.sample() for _ in range(count)])


def assert_alike(found, wanted):
    for (_, x), (_, y) in zip(leaves(found), leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


@pytest.mark.parametrize(
    ("algo", "obs_space", "action_space", "options"),
    [
        ("ppo", EVERY_KIND, EVERY_KIND, {}),
        ("ppo", Dict(a=VECTOR, b=VECTOR), FORCE, {"actor_keys": ["a"], "critic_keys": ["b"]}),
        ("dqn", Discrete(9), Discrete(3, start=4), {}),
        ("sac", IMAGE, FORCE, {}),
        ("td3", Tuple([Discrete(3), Discrete(3)]), Box(0, 1, ()), {}),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_gives_what_each_observation_would(algo, obs_space, action_space, options, count):
    policy, obs = random_policy(algo, obs_space, action_space, **options), rows_of(obs_space, count)
    actions, values = policy.act_batch(obs), policy.value_batch(obs)
    assert batch_space(action_space, count).contains(actions) and values.shape == (count,)
    assert batch_space(action_space, count).contains(policy.act_batch(obs, deterministic=False))
    for row in range(count):
        assert_alike(take(actions, row), policy.act(take(obs, row)))
        assert_alike(values[row], policy.value(take(obs, row)))


@pytest.mark.parametrize(
    "space", [VECTOR, Box(0, 1, (1,)), Box(0, 1, ()), Discrete(3), Tuple([Discrete(3)] * 3), IMAGE]
)
def test_a_batch_and_one_observation_are_never_taken_for_each_other(space):
    policy = random_policy("ppo", space, Discrete(2))
    for name in ("act", "value", "distribution"):
        for count in (1, 3):
            with pytest.raises(ValueError, match="For a batch, use act_batch"):
                getattr(policy, name)(rows_of(space, count))
        with pytest.raises(ValueError, match="This is one observation"):
            getattr(policy, f"{name}_batch")(space.sample())


@pytest.mark.parametrize(
    ("obs", "cause"),
    [
        ([(0, 1), (2, 0)], r"rows at obs\[0\], obs\[1\]"),
        (((0, 1), (2, 0)), r"rows at obs\[0\], obs\[1\]"),
        (([0, 1], [2]), r"has shape \(2,\)"),
        (([], []), "has no rows"),
        (([0, 1], [2, 7]), "outside its space"),
    ],
)
def test_a_batch_of_another_form_is_refused(obs, cause):
    with pytest.raises(ValueError, match=cause):
        random_policy("ppo", Tuple([Discrete(3)] * 2), Discrete(2)).act_batch(obs)


class Uneven(Masked):
    """Its episodes are 1 to 3 steps long."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.t = int(self.np_random.integers(3))
        return self.show()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("algo", "where"), [("ppo", "info"), ("dqn", "obs")])
def test_a_recurrent_policy_with_masks_drives_a_vector_env(mode, algo, where):
    envs = gymnasium.vector.SyncVectorEnv([lambda: Uneven(where)] * 3, autoreset_mode=mode)
    spaces = envs.single_observation_space, envs.single_action_space
    policy = random_policy(algo, *spaces, masked=True, recurrent=True)
    alone = [asyncrl.Policy(policy.model, masked=True) for _ in range(3)]
    (obs, info), final, ends = envs.reset(seed=0), np.zeros(3, bool), 0
    for _ in range(12):
        values = policy.value_batch(obs, info=info, final=final)
        actions = policy.act_batch(obs, info=info, final=final)
        for row in np.flatnonzero(~final):
            mask = {"action_mask": (obs if where == "obs" else info)["action_mask"][row]}
            assert_alike(values[row], alone[row].value(take(obs, row), info=mask))
            assert actions[row] == alone[row].act(take(obs, row), info=mask)
        obs, _, _, done, info = envs.step(actions)
        for row in np.flatnonzero(done):
            alone[row].reset()
            ends += 1
        if mode == "NextStep":
            final = done
            continue
        policy.reset(done)
        if mode == "Disabled" and done.any():
            obs, fresh = envs.reset(options={"reset_mask": done})
            if where == "info":
                info["action_mask"][done] = fresh["action_mask"][done]
    assert ends > 6


def test_memory_is_never_silently_lost_or_given_to_another_row():
    policy = random_policy("ppo", VECTOR, FORCE, recurrent=True)
    first = policy.act_batch([OBS, OBS])
    for call in (lambda: policy.act(OBS), lambda: policy.act_batch([OBS] * 3)):
        with pytest.raises(ValueError, match="remembers the episodes of 2 rows"):
            call()
    for rows in ([0, 1], [True], True):
        with pytest.raises(ValueError, match="a bool for each row"):
            policy.reset(rows)
    policy.reset([True, False])
    assert_alike(
        policy.distribution_batch([OBS, OBS]).mode(), second := policy.act_batch([OBS] * 2)
    )
    assert (second[0] == first[0]).all() and (second[1] != first[1]).all()
    policy.reset()
    assert_alike(policy.act(OBS), first[0])


def test_each_row_needs_a_legal_action_unless_it_is_final():
    policy = random_policy("ppo", VECTOR, Discrete(2), masked=True)
    info = {"action_mask": [[0, 1], [0, 0]]}
    with pytest.raises(ValueError, match="pass final="):
        policy.act_batch([OBS, OBS], info=info)
    with pytest.raises(ValueError, match="must be 2 values"):
        policy.act_batch([OBS, OBS], info={"action_mask": [0, 1]})
    with pytest.raises(ValueError, match="needs its action mask"):
        policy.act_batch([OBS, OBS], final=[False, True])
    assert policy.act_batch([OBS, OBS], info=info, final=[False, True])[0] == 1
    assert policy.act_batch([OBS, OBS], final=[True, True]).shape == (2,)


def trained_long(policy):
    if isinstance(policy.model, asyncrl.OffPolicyModel):
        policy.model.env_steps.fill_(10**6)
    return policy


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_chances_of_choices_are_those_of_acting(algo):
    policy = trained_long(random_policy(algo, VECTOR, Discrete(4, start=-1), masked=True))
    found = policy.distribution(OBS, info=(info := {"action_mask": [1, 1, 0, 1]}))
    many = {"action_mask": [info["action_mask"]] * 4000}
    actions = policy.act_batch([OBS] * 4000, deterministic=False, info=many)
    np.testing.assert_allclose(np.bincount(actions + 1) / 4000, found.probs, atol=0.025)
    assert_alike(np.exp([found.log_prob(x) for x in range(-1, 3)]), found.probs)
    assert found.log_prob(1) == -np.inf and found.probs.sum() == pytest.approx(1)
    assert_alike(found.entropy(), -sum(p * np.log(p) for p in found.probs if p))
    assert found.mode() == policy.act(OBS, info=info) and found.sample() in (-1, 0, 2)
    with pytest.raises(ValueError, match="outside its space"):
        found.log_prob(3)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_density_of_a_box_is_in_the_units_of_the_env(algo):
    policy = random_policy(algo, VECTOR, Box(10, 30, (1,)), log_std=-2.5)
    for weight in policy.model.parameters():  # So that little is near the bounds.
        weight.data *= 0.3 if weight.ndim == 2 else 1
    found, grid = trained_long(policy).distribution(OBS), np.linspace(10, 30, 4001)[1:-1]
    many = policy.distribution_batch([OBS] * len(grid))
    log_density = many.log_prob(grid[:, None])
    mass = np.exp(log_density) * 20 / 4000
    assert mass.sum() == pytest.approx(1, abs=5e-3)
    assert -(mass * log_density).sum() == pytest.approx(found.entropy(), abs=0.02)
    for actions in many.sample(), policy.act_batch([OBS] * 4000, deterministic=False):
        assert actions.mean() == pytest.approx(found.mean[0], abs=0.06 * found.std[0])
        assert actions.std() == pytest.approx(found.std[0], rel=0.05)
    assert found.mode() == policy.act(OBS) and np.isfinite(found.log_prob([30.0]))
    assert np.isfinite(found.log_prob([31.0])) == (algo == "ppo")


def test_a_nest_of_actions_has_a_distribution_for_each_part():
    policy = random_policy("ppo", VECTOR, EVERY_KIND)
    whole, rows = policy.distribution(OBS), policy.distribution_batch([OBS] * 3)
    action = whole.sample()
    assert EVERY_KIND.contains(action)
    assert_alike(whole.mode(), policy.act(OBS))
    assert_alike(whole.log_prob(action), sum(whole[key].log_prob(x) for key, x in action.items()))
    assert_alike(rows.log_prob(stack([action] * 3)), [whole.log_prob(action)] * 3)
    assert_alike(rows.entropy(), [sum(whole[key].entropy() for key in action)] * 3)
    assert (whole["grid"].probs > 0).sum(-1).tolist() == [[2, 3], [4, 2]]
    assert rows["pair"][0].probs.shape == (3, 2, 2) and rows["pair"][1].std.shape == (3, 2)
    for read, cause in [
        (lambda: whole.probs, r"distribution\['cell'\]"),
        (lambda: whole["cell"].mean, "use probs"),
        (lambda: whole["scalar"].probs, "Use mean"),
        (lambda: whole["cell"][0], "have parts"),
    ]:
        with pytest.raises(TypeError, match=cause):
            read()


@pytest.mark.parametrize("space", [MultiDiscrete([2, 3]), MultiBinary(2)])
def test_the_chances_of_all_actions_add_up_to_one(space):
    found = random_policy("ppo", VECTOR, space).distribution(OBS)
    actions = np.ndindex(*getattr(space, "nvec", (2, 2)))
    assert sum(np.exp(found.log_prob(action)) for action in actions) == pytest.approx(1)


class Cooled(asyncrl.PPO):
    class Model(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            return super().act(inputs, True)


class Bare(asyncrl.PPO):
    class Model(asyncrl.Model):
        pass


@pytest.mark.parametrize(
    ("algo", "cause"),
    [("td3", "no distribution. Use policy.act"), (Cooled, "overrides act"), (Bare, "defines no")],
)
def test_a_model_with_no_known_distribution_says_so(algo, cause):
    with pytest.raises(NotImplementedError, match=cause):
        random_policy(algo, VECTOR, FORCE).distribution(OBS)


def test_a_model_may_give_one_of_torchs_distributions():
    class Own(asyncrl.PPO):
        class Model(asyncrl.Model):
            def distribution(self, inputs):
                return torch.distributions.Categorical(inputs.obs)

    found = random_policy(Own, VECTOR, Discrete(3, start=1)).distribution(OBS)
    assert_alike((found.probs, found.mode(), found.log_prob(1)), (OBS / 21, 3, np.log(6 / 21)))
