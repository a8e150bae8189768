import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iree_replay.errors import UsageError
from iree_replay.values.elements import F32, ElementType
from iree_replay.values.tensor import Scalar, Tensor, type_name


def test_wrong_byte_count_is_refused():
    with pytest.raises(UsageError, match="2xf32 takes 8 bytes, but 7"):
        Tensor(F32, (2,), np.zeros(7, np.uint8))


def test_any_layout_and_byte_order_becomes_dense_row_major():
    array = np.arange(6, dtype=">i2").reshape(2, 3).T
    assert Tensor.from_array(array).data.tobytes() == array.astype("<i2").tobytes(order="C")


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("name", ["f32", "i4", "i1"])
def test_zero_dimensional_and_empty_tensors_keep_their_shape(shape, name):
    assert Tensor.from_array(np.ones(shape), ElementType.parse(name)).array.shape == shape


def test_first_packed_element_takes_the_lowest_bits():
    tensor = Tensor.from_array(np.array([1, -2, 3], ml_dtypes.int4))
    assert tensor.data.tobytes() == b"\xe1\x03"


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.data(), st.sampled_from([("i2", -2, 1), ("ui2", 0, 3), ("i4", -8, 7), ("ui4", 0, 15)]))
def test_packing_loses_nothing(data, kind):
    name, low, high = kind
    values = data.draw(st.lists(st.integers(low, high), max_size=9))
    assert Tensor.from_array(values, ElementType.parse(name)).array.tolist() == values


def test_only_the_low_bit_of_an_i1_counts():
    tensor = Tensor(ElementType.parse("i1"), (2,), np.array([0xFE, 0x03], np.uint8))
    assert tensor.array.tolist() == [False, True]


def test_scalar_becomes_a_zero_dimensional_tensor():
    tensor = Scalar("i64", -5).as_tensor()
    assert (tensor.type, tensor.array.item()) == ("i64", -5)


def test_dynamic_dimension_is_spelled_with_a_question_mark():
    assert type_name(F32, (2, None)) == "2x?xf32"
