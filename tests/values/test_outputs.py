import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.literals import parse_inputs
from iree_replay.values.outputs import check_outputs, format_value, write_outputs
from iree_replay.values.signature import Signature, Slot, TensorType
from iree_replay.values.tensor import Opaque, Scalar, Tensor

MATRIX = Tensor.from_array(np.array([[4, 5], [10, 11]], np.float32))
TYPES = ["i1", "i2", "i4", "ui4", "i24", "si32", "bf16", "f8E5M2", "f8E4M3FN", "f4E2M1FN", "cf64"]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_everything_is_printed_by_default():
    assert write_outputs([], [MATRIX, Scalar("i32", 7), None]) == (
        "result[0]: hal.buffer_view\n2x2xf32=[4 5][10 11]\nresult[1]: i32=7\nresult[2]: (null)\n"
    )


def test_only_dashes_are_printed():
    results = [MATRIX, Scalar("f32", 1.5), MATRIX]
    assert write_outputs(["", "-", "@a.bin"], results) == "f32=1.5\n"


def test_at_replaces_and_plus_appends():
    Path("a.bin").write_text("old")
    write_outputs(["@a.bin", "+a.bin", "@a.NPY", "+a.NPY"], [MATRIX, Scalar("i32", 7)] * 2)
    assert Path("a.bin").read_bytes() == MATRIX.data.tobytes() + b"\7\0\0\0"
    with Path("a.NPY").open("rb") as stream:
        assert [np.load(stream).tolist() for _ in range(2)] == [[[4, 5], [10, 11]], 7]


@pytest.mark.parametrize("name", TYPES)
@settings(
    derandomize=True,
    max_examples=10,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(shape=st.lists(st.integers(0, 3), max_size=3).map(tuple), seed=st.integers(0, 99))
def test_every_type_reads_back_from_both_kinds_of_file(name, shape, seed):
    element = ElementType.parse(name)
    length = element.byte_length(math.prod(shape))
    tensor = Tensor(element, shape, np.random.default_rng(seed).integers(0, 256, length, np.uint8))
    write_outputs(["@a.npy", "@a.bin"], [tensor, tensor])
    assert np.load("a.npy").shape == shape
    signature = Signature("main", (Slot("ref", TensorType(element, shape)),) * 2, ())
    for again in parse_inputs(["@a.npy", f"{tensor.type}=@a.bin"], signature):
        assert again.array.tobytes() == tensor.array.tobytes()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Tensor.from_array([1, -2, 3], ElementType.parse("i4")), "hal.buffer_view\n3xi4=1 -2 3"),
        (Tensor.from_bytes(np.array([10, 255], np.uint8), "hal.buffer"), "hal.buffer\n2x*8=0A FF"),
        (Opaque("custom.thing"), "custom.thing\n(no printer)"),
        ((Scalar("i32", 1), (None,)), "vm.list\n  [0]: i32=1\n  [1]: vm.list\n    [0]: (null)"),
    ],
)
def test_packed_tensors_buffers_and_lists_are_printed(value, text):
    assert format_value(value, 10) == text


@pytest.mark.parametrize("shape", [(1_000_000, 2), (2,) * 20, (10**9, 0)])
def test_tall_tensor_prints_briefly(shape):
    text = format_value(Tensor.from_array(np.zeros(shape, np.int8)), 4)
    assert len(text) < 500
    assert text.endswith("...")


def test_null_cannot_go_to_a_file():
    with pytest.raises(UsageError, match="result 0 is not a tensor"):
        write_outputs(["@a.npy"], [None])


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["-"], "2 results, but got 1"),
        (["-", "a.npy"], "not understood"),
        (["-", "@"], "file name is missing"),
        (["-", "@a.npz"], "archive"),
        (["-", "+nowhere/a.npy"], "no folder nowhere"),
        (["-", "@."], "is a folder"),
        (["-", "@old.npy"], "--force"),
        (["@a.npy", "@./a.npy"], "append with"),
    ],
)
def test_bad_output_is_refused_beforehand(specs, message):
    Path("old.npy").touch()
    with pytest.raises(UsageError, match=message):
        check_outputs(specs, 2, force=False)


def test_checking_allows_appending_or_force_and_writes_nothing():
    Path("old.npy").write_text("old")
    check_outputs([], 2, force=False)
    check_outputs(["+old.npy", "@new.npy"], 2, force=False)
    check_outputs(["@old.npy", "+old.npy"], 2, force=True)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
