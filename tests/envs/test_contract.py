import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from asyncrl.envs import contract

VECTOR = Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (VECTOR, np.zeros(3), r"obs has shape \(3,\), but its space has shape \(2,\)"),
        (VECTOR, 0.0, r"obs has shape \(\)"),
        (VECTOR, None, "obs has type NoneType"),
        (VECTOR, [0, 1e300], r"obs\[1\] is inf"),
        (Box(0, 1, (9, 9)), np.full((9, 9), np.nan), r"obs\[0, 0\] is nan"),
        (Box(0, 255, (1,), np.uint8), [0.5], "holds 0.5, which its space's dtype, uint8, cannot"),
        (Discrete(3, start=1), 0, "outside its space"),
        (MultiBinary(2), [0, 2], "outside its space"),
        (Dict(a=VECTOR), {"b": [0, 0]}, r"has keys \['b'\], but its space has keys \['a'\]"),
        (Dict(a=Tuple([VECTOR])), {"a": ([0, np.nan],)}, r"obs\['a'\]\[0\]\[1\] is nan"),
    ],
)
def test_an_observation_that_does_not_fit_is_described(space, value, message):
    with pytest.raises(contract.Breach, match=message):
        contract.reader(space, "obs")(value)


@pytest.mark.parametrize("value", [[3, 4], (3.0, 4.0), np.array([3.0, 4.0])])
def test_an_observation_is_cast_to_its_dtype_whatever_the_bounds_say(value):
    result = contract.reader(VECTOR, "obs")(value)
    assert (result.dtype, result.tolist()) == (np.float32, [3, 4])


@pytest.mark.parametrize("reward", [1, True, np.float32(1), np.ones(1)])
def test_any_single_number_is_a_reward(reward):
    assert repr(contract.read_reward(reward)) == "1.0"
