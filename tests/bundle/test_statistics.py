import numpy as np
import pytest

from iree_replay.bundle.records import Statistics
from iree_replay.bundle.statistics import summarize
from iree_replay.values.tensor import Tensor
from tests.bundle import builders as b

pytestmark = pytest.mark.filterwarnings("error")


def detailed(array):
    return summarize(Tensor.from_array(array), detailed=True)


def sketch(array):
    return np.frombuffer(detailed(array).sketch, "<f8")


def test_statistics_describe_the_finite_elements_and_locate_the_others():
    array = b.floats(0, 300_000).array.copy()
    array[[130_000, 290_000]], array[200_000] = np.nan, -np.inf
    finite, found = array[np.isfinite(array)].astype(np.float64), detailed(array)
    assert (found.minimum, found.maximum) == (finite.min(), finite.max())
    assert (found.nans, found.first_nan) == (2, 130_000)
    assert (found.infinities, found.first_infinity) == (1, 200_000)
    assert found.mean == pytest.approx(finite.mean(), abs=1e-6)
    assert found.rms == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-4)


def test_a_tensor_with_no_finite_element_has_a_range_of_zero():
    assert summarize(Tensor.from_array(np.float32([]))) == Statistics()
    assert summarize(Tensor.from_array(np.float16([np.nan]))) == Statistics(nans=1, first_nan=0)


def test_a_complex_nan_is_located_by_element():
    assert detailed(np.complex64([1, 2, complex(0, np.nan)])).first_nan == 2


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_magnitudes_keep_their_rms(scale):
    assert detailed(np.full(100, scale, np.float32)).rms / scale == pytest.approx(1)


@pytest.mark.parametrize(
    "permute",
    [np.flip, lambda a: np.roll(a, 31), lambda a: a.reshape(62, 62).T, np.sort],
    ids=["reversed", "rolled by the bucket count", "transposed", "sorted"],
)
def test_a_permutation_moves_the_sketch_about_as_far_as_the_tensor(permute):
    array = b.floats(0, 62 * 62).array
    other = permute(array).reshape(-1)
    assert detailed(other).mean == pytest.approx(detailed(array).mean, abs=1e-6)
    ratio = np.linalg.norm(sketch(other) - sketch(array)) / np.linalg.norm(other - array)
    assert 0.5 < ratio < 2


def test_one_wrong_element_among_a_million_moves_the_sketch():
    array = b.floats(0, 1_000_000).array
    other = array.copy()
    other[777_777] += 1
    assert 0.49 < np.linalg.norm(sketch(other) - sketch(array)) < 1.51
