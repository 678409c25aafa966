import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from asyncrl.rpc import codec

PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner, max_size=3)
    ),
)


def round_trip(value):
    buffers = []
    return codec.decode(codec.encode(value, buffers), buffers)


@given(PLAIN)
def test_plain_values_come_back_equal(value):
    assert repr(round_trip(value)) == repr(value)


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_keep_their_dtype_shape_and_bytes_and_are_writable(array):
    result = round_trip(array.T)
    assert (result.dtype, result.shape) == (array.dtype, array.T.shape)
    assert result.tobytes() == array.T.tobytes()
    assert result.flags.writeable


def test_a_large_array_is_a_snapshot_in_a_buffer_of_its_own():
    array, buffers = np.ones(100_000), []
    header = codec.encode({"x": array}, buffers)
    array[:] = 0
    assert len(header) < 100
    assert codec.decode(header, buffers)["x"].sum() == 100_000


@pytest.mark.parametrize("dtype", ["?", ">i4", "c8", "U3", "M8[s]"])
def test_a_large_array_of_any_layout_comes_back_equal(dtype):
    array = np.arange(80_000).reshape(200, 400).astype(dtype)[::-1, ::2].T
    np.testing.assert_array_equal(round_trip(array), array, strict=True)


def test_tensors_and_numpy_scalars_keep_their_type():
    tensor, scalar = round_trip([torch.arange(3.0, requires_grad=True), np.float32(2)])
    assert torch.equal(tensor, torch.arange(3.0))
    assert type(scalar) is np.float32


@pytest.mark.parametrize("value", [object(), np.array([{}]), np.array(["a"], "T"), {"f": len}])
def test_what_would_need_pickle_is_refused(value):
    with pytest.raises(TypeError, match="cannot be sent over RPC"):
        codec.encode(value, [])


def test_a_lent_array_is_not_copied_and_travels_once_however_many_names_it_has():
    array, buffers = np.arange(10_000.0), []
    lent = codec.lend(array)
    header = codec.encode({"a": lent, "b": lent}, buffers)
    (buffer,) = buffers
    assert np.shares_memory(buffer, array)
    assert all((x == array).all() for x in codec.decode(header, [buffer.copy()]).values())


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("prepare", [codec.lend, lambda x: x])
def test_bf16_arrives_bit_for_bit(size, prepare):
    sent = (torch.randn(size, 2) * 1e30).bfloat16().T
    (received,) = round_trip([prepare(sent)])
    assert received.dtype is torch.bfloat16
    assert torch.equal(received, sent)
