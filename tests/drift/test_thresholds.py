import numpy as np

from iree_replay.drift.thresholds import Check, rounds
from iree_replay.drift.tolerance import Rule
from iree_replay.values.tensor import Tensor

RULE = Rule(0, 1e-3, scaled=True)


def check(right, error):
    values = np.full(4, right, np.float32)
    return Check(Tensor.from_array(values), Tensor.from_array(values + np.float32(error)), RULE)


def allowed(found, value):
    return found.atol["f32"] + found.rtol * value


def test_a_large_fault_leaves_all_the_room_that_our_tolerance_does():
    (found,) = rounds([check(2, 1)])
    assert 2e-3 <= allowed(found, 2) < 1


def test_a_fault_just_past_our_tolerance_is_caught():
    (found,) = rounds([check(2, 2.1e-3)])
    assert 1.9e-3 < allowed(found, 2) < 2.1e-3


def test_a_large_output_does_not_hide_a_fault_in_a_small_one():
    whole, closer = rounds([check(1e4, 0), check(1, 0.1)])
    assert list(whole.checks) == [0, 1] and allowed(whole, 1e4) >= 10
    assert list(closer.checks) == [1] and allowed(closer, 1) < 0.1


def test_rounding_tightens_nothing():
    assert rounds([check(2, 1.99e-3)]) == rounds([check(2, 0)])
