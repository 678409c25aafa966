import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncrl
from tests.probes import MODES, Sampled, vector

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
INTEGERS = st.sampled_from([np.int8, np.int32, np.int64])


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1", "u2", "u4", "bool"]))
    bounds = [(0, 1), (1, 1)] + [(3, 100)] * (dtype != "bool") + [(-5, -2)] * (dtype[0] in "fi")
    bounds += [(-np.inf, np.inf), (0.1, np.inf), (-np.inf, -3), (0.1, 0.3)] * (dtype[0] == "f")
    return spaces.Box(*draw(st.sampled_from(bounds)), draw(SHAPES), np.dtype(dtype).type)


@st.composite
def multidiscretes(draw):
    counts = np.random.default_rng(0).integers(1, 5, draw(SHAPES.filter(len)))
    return spaces.MultiDiscrete(counts, draw(INTEGERS), start=counts * draw(st.integers(-1, 1)))


SPACES = st.recursive(
    boxes()
    | multidiscretes()
    | st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3), dtype=INTEGERS)
    | st.builds(spaces.MultiBinary, st.integers(1, 3) | SHAPES.filter(len)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["b", "a.x", "", "items"]), inner, min_size=1).map(
            spaces.Dict
        )
    ),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    SPACES,
    SPACES,
    st.sampled_from(["local", "server"]),
    st.sampled_from([None, *MODES]),
    st.sampled_from(["ppo", "impala", "appo"]),
    st.booleans(),
)
def test_generated_spaces_train_and_load(
    train, observation_space, action_space, inference, mode, algo, recurrent
):
    def make():
        return gymnasium.wrappers.TimeLimit(Sampled(observation_space, action_space), 5)

    run = train(
        algo,
        env=vector(make, mode) if mode else make,
        model={"recurrent": recurrent},
        algo={"max_lag": 0},
        stop={"steps": 64},
        inference=inference,
    )
    assert run.metrics[-1]["learner/approx_kl"] == pytest.approx(0, abs=1e-6)
    policy, obs = asyncrl.load(run), observation_space.sample()
    assert (policy.model.observation_space, policy.model.action_space) == (
        observation_space,
        action_space,
    )
    assert action_space.contains(policy.act(obs))
    assert np.isfinite(policy.value(obs))


@pytest.mark.parametrize("algo", ["ppo", "impala", "appo"])
def test_float64_vectors_and_uint8_images_train_together_and_keep_their_dtypes(train, algo):
    seen = []

    class Looking(getattr(asyncrl, algo.upper())):
        def update(self, batch, *args):
            seen.append({key: x.dtype for key, x in batch.obs.items()})
            return super().update(batch, *args)

    observed = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8), vector=spaces.Box(-1, 1, (2,), np.float64)
    )
    train(Looking, env=lambda: Sampled(observed, spaces.Box(-1, 1, (2,), np.float64)))
    assert seen[-1] == {"image": np.uint8, "vector": np.float64}


def test_blackjack_has_45_features_and_a_2_by_3_multibinary_has_6(train):
    blackjack = asyncrl.load(train(env="Blackjack-v1")).model
    binary = asyncrl.ActorCritic(spaces.MultiBinary([2, 3]), spaces.Discrete(2))
    assert [model.encoder.layers[0].in_features for model in (blackjack, binary)] == [45, 6]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2)]),
        spaces.Dict(),
        spaces.Box(0, 1, (0,)),
        spaces.Discrete(10**12),
    ],
    ids=repr,
)
def test_other_spaces_are_refused_by_name_before_anything_starts(train, tmp_path, space, side):
    pair = [spaces.Discrete(2), spaces.Discrete(2)]
    pair[side] = spaces.Dict(part=space)
    with pytest.raises(asyncrl.ConfigError, match=rf"_space\['part'\] = {type(space).__name__}"):
        train(env=lambda: Sampled(*pair))
    assert not list(tmp_path.iterdir())
