import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iree_replay.bundle import codec
from iree_replay.bundle import records as r
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.writer import BundleWriter
from iree_replay.errors import DamagedBundleError
from iree_replay.values.elements import ElementType, _codes_by_name
from iree_replay.values.tensor import Tensor
from tests.bundle import builders as b

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
textures = st.sampled_from(["random", "zero", "normal", "sparse", "repeating"])
seeds = st.integers(0, 1 << 32)
ELEMENTS = [
    ElementType(code) for code in sorted({*_codes_by_name().values(), 0x10000001, 0x7F000003})
]


def filled(size, width, texture, seed):
    rng = np.random.default_rng(seed)
    if texture in ("normal", "sparse"):
        values = rng.standard_normal(size // 2 + 1).astype(f"f{max(2, min(8, width))}")
        return (np.maximum(values, 0) if texture == "sparse" else values).view(np.uint8)[:size]
    data = rng.integers(0, 1 if texture == "zero" else 256, size, np.uint8)
    return np.resize(data[:1999], size) if texture == "repeating" else data


def encoded(data, width):
    chosen, parts = codec.encode(data, width)
    return chosen, np.frombuffer(b"".join(parts), np.uint8)


@seeded
@given(
    st.integers(0, 200) | st.integers(4000, 80_000) | st.integers(500, 9000).map(lambda n: 8 * n),
    st.sampled_from([1, 2, 4, 8]),
    textures,
    seeds,
)
def test_any_chunk_decodes_to_itself_and_never_grows(size, width, texture, seed):
    data, into = filled(size, width, texture, seed), np.empty(size, np.uint8)
    chosen, payload = encoded(data, width)
    assert payload.size <= size
    codec.decode(chosen, payload, into)
    assert np.array_equal(into, data)


@pytest.mark.parametrize("width", [2, 4, 8])
def test_floats_go_through_lanes_which_tolerate_padding(width):
    data, into = filled(1 << 16, width, "normal", 0), np.empty(1 << 16, np.uint8)
    chosen, payload = encoded(data, width)
    assert chosen == width
    codec.decode(chosen, np.pad(payload, (0, 50)), into)
    assert np.array_equal(into, data)


@pytest.mark.parametrize("texture", ["zero", "normal", "sparse"])
def test_a_payload_that_is_cut_or_of_another_length_is_refused(texture):
    chosen, payload = encoded(filled(8192, 4, texture, 0), 4)
    for cut, size in [(0, 8192), (3, 8192), (-1, 8192), (None, 8188), (None, 8196)]:
        with pytest.raises(DamagedBundleError):
            codec.decode(chosen, payload[:cut], np.empty(size, np.uint8))


@pytest.mark.filterwarnings("error")
@settings(seeded, max_examples=15)
@given(
    st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 45]), max_size=3) | st.just([4099]), textures, seeds
)
def test_tensors_of_every_element_type_read_back_bit_for_bit(
    tmp_path_factory, shape, texture, seed
):
    path = tmp_path_factory.getbasetemp() / "tensors.ireebundle"
    tensors = [
        Tensor(
            e,
            tuple(shape),
            filled(e.byte_length(math.prod(shape)), e.dtype.itemsize, texture, seed),
        )
        for e in ELEMENTS
    ]
    writer = BundleWriter(path, force=True)
    writer.metadata(b.HEADER)
    writer.metadata(r.Expectation(0, 0, tuple(writer.tensor(t, sketch=True) for t in tensors)))
    writer.close(b.COMPLETE)
    with BundleReader(path) as reader:
        for tensor, found in zip(
            tensors, reader.value(reader.expectations[0, 0].values), strict=True
        ):
            assert (found.element, found.shape) == (tensor.element, tensor.shape)
            assert np.array_equal(found.data, tensor.data)
