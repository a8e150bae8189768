import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from iree_replay.errors import UsageError
from iree_replay.values.elements import ElementType
from iree_replay.values.literals import parse_inputs
from iree_replay.values.signature import Signature, Slot, TensorType
from iree_replay.values.tensor import Scalar

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, *arrays, version=None):
    with Path(name).open("wb") as stream:
        for array in arrays:
            np.lib.format.write_array(stream, np.asarray(array), version)


def parse(*texts, slots=None):
    return parse_inputs(texts, Signature("main", slots or (Slot("ref"),) * len(texts), ()))


def vector_of(name):
    return Slot("ref", TensorType(ElementType.parse(name), (None,)))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "array",
    [MATRIX, MATRIX.T, MATRIX.astype(">i8"), MATRIX.astype(">c8").T, MATRIX > 2, 3.5, MATRIX[:0]],
)
def test_any_layout_byte_order_and_version_of_npy_is_read(array, version):
    save("a.npy", array, version=version)
    np.testing.assert_array_equal(parse("@a.npy")[0].array, array)


@pytest.mark.parametrize("name", ["my array.npy", "A.NPY", "a=b.npy", "1.npy", "no-suffix"])
def test_npy_may_have_any_name_and_a_stated_type(name):
    save(name, MATRIX, MATRIX)
    for tensor in parse(f"@{name}", f"+{name}", f"2x3xf32=@{name}"):
        assert tensor.array.tolist() == MATRIX.tolist()


def test_at_rewinds_plus_goes_on_and_star_takes_the_rest():
    save("a.npy", 1, 2, 3)
    values = parse("+a.npy", "+./a.npy", "@a.npy", "*a.npy", slots=(Slot("i32"),) * 5)
    assert values == [Scalar("i32", number) for number in (1, 2, 1, 2, 3)]


def test_raw_file_is_read_in_pieces():
    MATRIX.tofile("a.bin")
    values = parse("2xf32=@a.bin", "&3xf32=+a.bin", "f32=@a.bin")
    assert [value.array.tolist() for value in values] == [[0, 1], [2, 3, 4], 0]


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_npy_may_come_through_a_pipe():
    save("a.npy", MATRIX)
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as stream:
            stream.write(Path("a.npy").read_bytes())
        assert parse(f"@/dev/fd/{reader}")[0].array.tolist() == MATRIX.tolist()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bf16", ml_dtypes.bfloat16),
        ("f8E4M3FN", ml_dtypes.float8_e4m3fn),
        ("f8E5M2", ml_dtypes.float8_e5m2),
        ("f4E2M1FN", ml_dtypes.float4_e2m1fn),
        ("i4", ml_dtypes.int4),
        ("i4", np.int8),
    ],
)
def test_type_that_npy_cannot_name_comes_from_the_slot_or_the_literal(name, dtype):
    np.save("a.npy", np.array([1, -2, 3], dtype))
    for tensor in parse("@a.npy", f"3x{name}=@a.npy", slots=(vector_of(name), Slot("ref"))):
        assert (tensor.type, tensor.array.tolist()) == (f"3x{name}", [1, -2, 3])


@pytest.mark.parametrize(
    ("name", "array"), [("f32", np.ones(2, ml_dtypes.bfloat16)), ("i4", np.array([99], np.int8))]
)
def test_array_that_does_not_fit_the_slot_is_not_reinterpreted(name, array):
    np.save("a.npy", array)
    with pytest.raises(UsageError, match="wrong element type"):
        parse("@a.npy", slots=(vector_of(name),))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["@missing.npy"], "cannot read missing.npy"),
        (["@"], "file name is missing"),
        (["@a.bin"], "raw bytes need a type"),
        (["7xf32=@a.bin"], "7xf32 takes 28 bytes, but a.bin has 24 left"),
        (["99999x999999xf32=@a.bin"], "has 24 left"),
        (["3x2xf32=@a.npy"], "holds a 2x3xf32, not a 3x2xf32"),
        (["2x3xi32=@a.npy"], "holds a 2x3xf32, not a 2x3xi32"),
        (["@a.npy", "+a.npy"], "input 1.*no array left"),
        (["@a.npz"], "unzip it"),
        (["2xf32=@a.npz"], "unzip it"),
        (["@pickle.npy"], "does not hold plain numbers"),
    ],
)
def test_unusable_file_is_refused_with_its_cause(texts, message):
    MATRIX.tofile("a.bin")
    np.save("a.npy", MATRIX)
    np.savez("a.npz", MATRIX)
    np.save("pickle.npy", np.array([{}]))
    with pytest.raises(UsageError, match=message):
        parse(*texts)


def test_npy_cut_anywhere_is_refused():
    save("a.npy", MATRIX)
    whole = Path("a.npy").read_bytes()
    for length in range(len(whole)):
        Path("a.npy").write_bytes(whole[:length])
        with pytest.raises(UsageError):
            parse("@a.npy")
