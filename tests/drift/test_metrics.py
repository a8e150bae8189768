import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iree_replay.bundle.masks import magnitude
from iree_replay.bundle.reader import BundleReader
from iree_replay.bundle.records import TensorRef
from iree_replay.bundle.statistics import summarize
from iree_replay.bundle.writer import BundleWriter
from iree_replay.drift.metrics import measure, measure_stored
from iree_replay.drift.tolerance import Rule, rule_for
from iree_replay.errors import DamagedBundleError
from iree_replay.options import Tolerance
from iree_replay.values.elements import ElementType
from iree_replay.values.tensor import Tensor
from tests.bundle.builders import COMPLETE, HEADER

FLOATS = ["f16", "bf16", "f32", "f64", "f8E5M2", "f8E4M3FN", "f8E4M3FNUZ", "cf64", "cf128"]
INTEGERS = ["i1", "i2", "i4", "ui4", "i8", "ui16", "i32", "i64", "ui64"]
seeded = settings(max_examples=150, derandomize=True, deadline=None)


def tensor(values, name="f32"):
    return Tensor.from_array(np.asarray(values), ElementType.parse(name))


def default(first, second):
    return measure(first, second, rule_for(Tolerance(), first.element))


def any_bits(name, size, seed):
    element = ElementType.parse(name)
    data = np.random.default_rng(seed).integers(0, 256, element.byte_length(size), np.uint8)
    return Tensor(element, (size,), data)


@seeded
@given(st.sampled_from(FLOATS + INTEGERS), st.integers(0, 70), st.integers(0, 99))
def test_any_bits_are_identical_to_themselves(name, size, seed):
    found = default(any_bits(name, size, seed), any_bits(name, size, seed))
    assert found.identical and found.within_tolerance and found.max_abs_error == 0


@seeded
@given(st.sampled_from(INTEGERS), st.integers(1, 70), st.integers(0, 99), st.data())
def test_one_integer_off_by_one_is_found_where_it_is(name, size, seed, data):
    first, at = any_bits(name, size, seed), data.draw(st.integers(0, size - 1))
    values = first.array.copy()
    values[at] ^= values.dtype.type(1)
    found = measure(
        first, Tensor.from_array(values, first.element), rule_for(Tolerance(atol=9), first.element)
    )
    assert (found.within_tolerance, found.max_abs_error, found.position) == (False, 1, [at])


@seeded
@given(st.sampled_from(["f16", "bf16", "f32", "f64"]), st.integers(1, 100_000), st.integers(0, 99))
def test_the_figures_are_those_of_their_definitions(name, size, seed):
    random = np.random.default_rng(seed)
    values = random.standard_normal(size)
    first, second = tensor(values, name), tensor(values + random.standard_normal(size) / 8, name)
    a, b = first.array.astype(np.float64), second.array.astype(np.float64)
    found, norm = measure(first, second, Rule(0.125, 0.0)), np.linalg.norm
    assert found.max_abs_error == pytest.approx(np.abs(a - b).max(), rel=1e-5)
    assert found.relative_l2 == pytest.approx(norm(a - b) / max(norm(a), norm(b)), rel=1e-3)
    assert found.cosine == pytest.approx(a @ b / norm(a) / norm(b), abs=1e-3)
    assert found.mismatched == pytest.approx((np.abs(a - b) > 0.125).sum(), abs=1)


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64", "cf64"])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_one_wrong_element_among_a_million_is_caught_at_any_scale(name, scale):
    values = np.random.default_rng(0).standard_normal(1_000_000) * scale
    wrong = values.copy()
    wrong[654_321] += scale / 2
    found = default(tensor(values, name), tensor(wrong, name))
    assert (found.mismatched, found.position) == (1, [654_321])


def test_a_masks_huge_values_do_not_hide_an_error_in_the_rest():
    values = np.float32([1, 2, 3, -3.4e38, -1e9, -np.inf] * 10)
    assert not default(tensor(values), tensor(values + np.float32(0.01))).within_tolerance


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        (math.nan, -math.nan, True),
        (math.inf, math.inf, True),
        (0.0, -0.0, True),
        (math.inf, -math.inf, False),
        (math.nan, math.inf, False),
        (1.0, math.nan, False),
        (math.inf, 3e38, False),
    ],
)
def test_nan_and_infinity_must_stand_where_they_stood(first, second, passes):
    for rule in (rule_for(Tolerance(), ElementType.parse("f32")), Rule(1e30, 1e30)):
        assert measure(tensor([1, first]), tensor([1, second]), rule).within_tolerance is passes


def test_neighbouring_floats_are_one_ulp_apart_even_across_zero():
    tiny = np.finfo(np.float32).smallest_subnormal
    assert default(tensor([1.0]), tensor([np.nextafter(np.float32(1), 2)])).max_ulps == 1
    assert default(tensor([tiny]), tensor([-tiny])).max_ulps == 2


@pytest.mark.parametrize("name", ["f4E2M1FN", "f8E8M0FNU", "f8E5M2", "f8E4M3FNUZ", "f16", "bf16"])
def test_ulps_count_the_values_that_lie_between(name):
    element = ElementType.parse(name)
    bits = np.arange(1 << element.bits).astype(f"u{element.dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        ladder = np.unique(bits.view(element.dtype).astype(np.float64))
    ladder = ladder[np.isfinite(ladder)]
    for ours, theirs in np.random.default_rng(0).integers(0, ladder.size, (40, 2, 3)):
        found = default(tensor(ladder[ours], name), tensor(ladder[theirs], name))
        assert found.max_ulps == abs(ours - theirs).max()


@pytest.mark.parametrize(
    ("name", "unit", "mask"),
    [("f32", 1, -1e9), ("f16", 1, -6e4), ("f64", 1e200, 0), ("f64", 1e-200, 0)],
)
def test_statistics_see_an_error_beside_a_mask_and_at_any_magnitude(name, unit, mask):
    def estimate(values):
        pair = (tensor(unit * each + masks, name) for each in (right, values))
        refs = [
            TensorRef(t.element, t.shape, t.data.tobytes(), summarize(t, detailed=True), kept=False)
            for t in pair
        ]
        rule = rule_for(Tolerance(), refs[0].element)
        return measure_stored((None, refs[0]), (None, refs[1]), rule)

    right, masks = np.random.default_rng(0).standard_normal(256), np.repeat([0, mask], 128)
    assert estimate(right * (1 + ElementType.parse(name).epsilon)).within_tolerance
    assert not estimate(right + np.eye(256)[7]).within_tolerance


@pytest.mark.parametrize("mask", [0, -1e9])
def test_the_magnitude_of_a_large_tensor_leaves_out_only_a_mask(mask):
    values = np.random.default_rng(0).normal(0, 100, 300_000).astype(np.float32)
    values[-1] = mask
    assert magnitude(values) == pytest.approx(100, rel=0.01)


def test_large_tensors_are_read_whole_and_damage_to_either_is_raised(tmp_path):
    def stored(name, values):
        writer = BundleWriter(tmp_path / name)
        writer.metadata(HEADER)
        ref = writer.tensor(tensor(values))
        writer.close(COMPLETE)
        return BundleReader(tmp_path / name), ref

    values = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    sound, other = stored("a", values), stored("b", np.append(values[:-1], 9))
    assert measure_stored(sound, other, Rule()).position == [values.size - 1]
    with other[0].path.open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(64))
    for sides in ((sound, other), (other, sound)):
        with pytest.raises(DamagedBundleError, match="checksum"):
            measure_stored(*sides, Rule())


def test_zeros_against_values_give_a_relative_error_of_one_not_an_absurd_one():
    found = default(tensor([0.0, 0.0]), tensor([1e-3, 0.0]))
    assert (found.within_tolerance, found.relative_l2) == (False, 1.0)


def test_tensors_of_other_types_or_sizes_never_pass():
    assert not default(tensor([1, 2]), tensor([1, 2], "i32")).within_tolerance
    assert not default(tensor([]), tensor([0])).within_tolerance
