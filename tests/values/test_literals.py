import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iree_replay.errors import UsageError
from iree_replay.values.elements import F32
from iree_replay.values.literals import parse_expected, parse_inputs
from iree_replay.values.signature import Signature, Slot, TensorType
from iree_replay.values.tensor import Scalar
from tools import fuzz_literals

ANY = Slot("ref")
PAIR = Slot("ref", TensorType(F32, (2,)))


def parse(text, slot=ANY):
    [value] = parse_inputs([text], Signature("main", (slot,), ()))
    return value


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("2x2xf32=[1 2][3 4]", [[1, 2], [3, 4]]),
        ("2x2xi8=[[1, 2],\n [3, 4]]", [[1, 2], [3, 4]]),
        (' "2 x F32 = 1 2" ', [1, 2]),
        ("3xf16=7", [7, 7, 7]),
        ("2xf32", [0, 0]),
        ("2xf32=", [0, 0]),
        ("f32=3", 3),
        ("0x3xf32", []),
        ("0xf32=[]", []),
        ("4xf32=-inf 0x1p-1 010 1e99", [-math.inf, 0.5, 10, math.inf]),
        ("4xi32=010 -0x10 1e3 2.0", [8, -16, 1000, 2]),
        ("2xi32=+1 +2", [1, 2]),
        ("2xi8=255 -128", [-1, -128]),
        ("2xui64=18446744073709551615 0", [2**64 - 1, 0]),
        ("6xi1=1 0 01 00 true False", [True, False] * 3),
        ("8xi4=10 32 54 76", list(range(8))),
        ("4xui4=21", [1, 2, 1, 2]),
        ("3xi4=-8 0 7", [-8, 0, 7]),
        ("5xui2=3", [3] * 5),
        ("2xui4=10 15", [10, 15]),
        ("ui4=12", 12),
        ("3xf4E2M1FN=0.5 -6 1", [0.5, -6, 1]),
        ("3xcf64=0000803f00000040 1-2j 3", [1 + 2j, 1 - 2j, 3]),
        ("1xcomplex<f32>=2j", [2j]),
        ("*8=ff", 255),
    ],
)
def test_literal_gives_its_elements(text, values):
    assert parse(text).array.tolist() == values


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("5", "f32", 5.0),
        ("+5", "i32", 5),
        ("010", "i32", 8),
        ("010", "f64", 10.0),
        ("0xf32", "i32", 0xF32),
        ("9007199254740993", "i64", 2**53 + 1),
        ("i32=5", "i32", 5),
        ("i32=5", "f32", 5.0),
    ],
)
def test_bare_number_is_typed_by_its_slot(text, kind, value):
    assert parse(text, Slot(kind)) == Scalar(kind, value)


def test_bare_number_fills_a_zero_dimensional_tensor():
    assert parse("1.5", Slot("ref", TensorType(F32, ()))).type == "f32"


@pytest.mark.parametrize("text", ["0xf32", "0xbf16", "0xcf64", "0xf8E5M2"])
def test_empty_tensor_that_looks_like_hex_is_a_tensor(text):
    assert parse(text).type == text


def test_ampersand_gives_a_bare_buffer():
    assert parse("&4xf32=1").container == "hal.buffer"


@pytest.mark.parametrize("text", ["(null)", "(ignored)"])
def test_null_is_none(text):
    assert parse(text) is None


@pytest.mark.parametrize(
    ("text", "slot", "message"),
    [
        ("", ANY, "it is empty"),
        ("2x2xf32=1 2 3", ANY, "has 4 elements, but got 3"),
        ("0xf32=1", ANY, "has 0 elements, but got 1"),
        ("2xf32=1 1_0", ANY, "'1_0' is not a number"),
        ("i32=1.5", ANY, "not an integer"),
        ("i32=08", ANY, "octal"),
        ("ui8=-1", ANY, "holds 0 to 255"),
        ("i1=2", ANY, "write 0, 1, true or false"),
        ("*16=ff", ANY, "4 hex digits"),
        ("2xfloat=1", ANY, "unknown element type 'float'"),
        ("?x2xf32=1", ANY, "no dynamic dimensions"),
        ("-1xf32", ANY, "negative"),
        ("[1, 2]", ANY, "no type"),
        ("x.npy", ANY, "needs an @"),
        ("3xf32", PAIR, "wrong shape"),
        ("2xi32", PAIR, "wrong element type"),
        ("5", PAIR, "write 2xf32="),
        ("&2xf32", PAIR, "drop the &"),
        ("(null)", PAIR, "cannot be null"),
        ("(null)", Slot("i32"), "cannot be null"),
        ("1.5", Slot("i32"), "expected an i32 integer"),
        ("4294967296", Slot("i32"), "does not fit"),
        ("2xi32=1", Slot("i32"), "give a bare number"),
    ],
)
def test_mistake_is_refused_naming_the_input_and_the_cause(text, slot, message):
    with pytest.raises(UsageError, match=rf"^input 1\b.*{message}"):
        parse_inputs(["f32", text], Signature("main", (ANY, slot), ()))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("99999999999x99999999999xf32", id="elements"),
        pytest.param("0x99999999999x99999999999xf32", id="empty"),
        pytest.param("100000x100000xf32=1", id="bytes"),
        pytest.param("1x" * 10_000 + "f32", id="rank"),
        pytest.param("f32=" + "[" * 100_000, id="brackets"),
        pytest.param("i32=" + "9" * 100_000, id="digits"),
    ],
)
def test_absurd_literal_gets_a_short_refusal_with_the_limit(text):
    with pytest.raises(UsageError, match="the limit is") as refusal:
        parse(text)
    assert len(str(refusal.value)) < 200


def test_long_literal_parses_quickly():
    started = time.process_time()
    assert parse("50000x2xf32=" + "[1.5, -2e3]" * 50_000).array[-1].tolist() == [1.5, -2000]
    assert time.process_time() - started < 3


@pytest.mark.parametrize("count", [0, 2])
def test_wrong_number_of_inputs_is_refused(count):
    with pytest.raises(UsageError, match=f"takes 1 input, but got {count}"):
        parse_inputs(["2xf32"] * count, Signature("main", (PAIR,), ()))


STEP = Signature("step", (PAIR, Slot("i32")), (Slot("f32"), PAIR))


def test_expected_values_go_on_into_the_arguments():
    scalar, ignored, argument, count = parse_expected(["3", "(ignored)", "2xf32=1", "4"], STEP)
    assert (scalar, ignored, count) == (Scalar("f32", 3.0), None, Scalar("i32", 4))
    assert argument.type == "2xf32"


def test_expected_value_of_the_wrong_type_is_left_to_the_comparison():
    tensor, other, _, scalar = parse_expected(["2xi8", "3xf16", "2xf32", "1.5"], STEP)
    assert (tensor.type, other.type, scalar) == ("2xi8", "3xf16", Scalar("f64", 1.5))


@pytest.mark.parametrize("count", [1, 5])
def test_wrong_number_of_expected_values_is_refused(count):
    with pytest.raises(UsageError, match=f"has 2 results, but got {count} expected"):
        parse_expected(["(ignored)"] * count, STEP)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.floats(allow_nan=False, width=32)), st.sampled_from([repr, float.hex]))
def test_floats_read_back_exactly(values, spell):
    assert parse(f"{len(values)}xf32={' '.join(map(spell, values))}").array.tolist() == values


def test_fuzzer_finds_nothing_in_its_first_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fuzz_literals, "SLOW_SECONDS", 5)
    monkeypatch.setattr(fuzz_literals.numerals, "MAX_LITERAL_BYTES", fuzz_literals.LITERAL_BYTES)
    assert not list(filter(None, (fuzz_literals.run_case(0, case) for case in range(500))))
