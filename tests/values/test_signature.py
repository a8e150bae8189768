import math

import numpy as np
import pytest

from iree_replay.errors import UsageError
from iree_replay.values.elements import F32, F64
from iree_replay.values.signature import Signature, Slot, TensorType, fit_scalar
from iree_replay.values.tensor import Scalar, Tensor

MAIN = Signature("main", (Slot("ref", TensorType(F32, (None, 3))), Slot("i32"), Slot("ref")), ())


def test_wrong_count_shows_the_signature():
    with pytest.raises(UsageError, match=r"main\(\?x3xf32, i32, tensor\) takes 3 inputs, but got"):
        MAIN.check_count(1)


def test_dynamic_dimension_and_untyped_slot_admit_anything():
    MAIN.check_tensor(0, F32, (7, 3))
    MAIN.check_tensor(2, F64, ())


@pytest.mark.parametrize("shape", [(7, 4), (3,), (1, 1, 3)])
def test_wrong_shape_is_refused(shape):
    with pytest.raises(UsageError, match="input 0 of main has the wrong shape"):
        MAIN.check_tensor(0, F32, shape)


def test_f64_for_f32_mentions_demotion():
    with pytest.raises(UsageError, match=r"wrong element type.*demote-f64-to-f32"):
        MAIN.check_tensor(0, F64, (1, 3))


@pytest.mark.parametrize(
    ("value", "wanted", "result"),
    [
        (3, "f32", 3.0),
        (0.1, "f32", float(np.float32(0.1))),
        (1e300, "f32", math.inf),
        (2.0, "i32", 2),
        (True, "i32", 1),
        (np.int8(-3), "i64", -3),
        (2**32 - 1, "i32", -1),
        (Scalar("i32", 4), "f64", 4.0),
        (Tensor.from_array(np.float32(5)), "i32", 5),
    ],
)
def test_number_takes_the_type_of_its_slot(value, wanted, result):
    fitted = fit_scalar(value, wanted)
    assert fitted == Scalar(wanted, result)
    assert type(fitted.value) is type(result)


@pytest.mark.parametrize("value", [1.5, math.nan, math.inf, 2**32, "1", 1j, None, np.ones(1)])
def test_what_an_i32_cannot_hold_is_refused(value):
    with pytest.raises(UsageError, match="i32"):
        fit_scalar(value, "i32")
