import ml_dtypes
import numpy as np
import pytest

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType

parse = ElementType.parse


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("i1", 0x13000008),
        ("i4", 0x10000004),
        ("i24", 0x10000018),
        ("si16", 0x11000010),
        ("ui64", 0x12000040),
        ("bf16", 0x22000010),
        ("cf64", 0x23000040),
        ("f8E4M3FN", 0x25000008),
        ("*8", 0x00000008),
    ],
)
def test_names_stand_for_the_hal_codes(name, code):
    assert parse(name).code == parse(name.upper()).code == code
    assert ElementType(code).name == name


def test_mlir_spelling_of_complex_is_understood():
    assert parse("complex<f64>") == parse("cf128")


def test_unknown_name_is_refused_with_examples():
    with pytest.raises(UsageError, match=r"'float32'.*f32"):
        parse("float32")


def test_unknown_code_is_opaque():
    unknown = ElementType(0x7F000010)
    assert (unknown.name, unknown.is_float, unknown.is_integer) == ("*16", False, False)


def test_types_without_a_hal_code_reach_the_runtime_as_opaque():
    assert parse("f8E3M4").hal_code == parse("*8").code


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(">i4", "i32"), ("u1", "ui8"), ("?", "i1"), (">f8", "f64"), (ml_dtypes.int4, "i4")],
)
def test_numpy_types_map_to_what_modules_report(dtype, name):
    assert ElementType.of(np.dtype(dtype)).name == name


def test_numpy_type_without_a_counterpart_is_refused():
    with pytest.raises(UsageError, match="astype"):
        ElementType.of(np.dtype("U3"))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("i32", "ui32", True),
        ("*16", "bf16", True),
        ("i32", "f32", False),
        ("f16", "bf16", False),
        ("i32", "i64", False),
    ],
)
def test_storage_ignores_signedness_but_not_width_or_float_format(one, other, same):
    assert parse(one).same_storage(parse(other)) is parse(other).same_storage(parse(one)) is same


def test_packed_length_rounds_up_to_whole_bytes():
    assert [parse("i4").byte_length(count) for count in range(4)] == [0, 1, 1, 2]


def test_only_floats_have_an_epsilon():
    assert [parse(name).epsilon for name in ("bf16", "cf64", "i32")] == [2**-7, 2**-23, 0]
