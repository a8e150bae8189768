"""Capturing asynchronous calls."""

import iree.runtime as rt
import numpy as np
import pytest

import iree_replay
from iree_replay.workflows import jobs
from tests.support import DEVICES
from tests.workflows.applications import (
    ASYNC,
    IN_PLACE,
    MATMUL,
    ONES,
    SECOND,
    Fenced,
    calls,
    limits,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.ireebundle"


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_arguments_are_read_only_once_the_wait_fence_is_signalled(path, device, live):
    with iree_replay.capture(path, source=MATMUL, compile_flags=ASYNC, live=live):
        app = Fenced(MATMUL, "main", device, ASYNC)
        a, b, ready = app.view(np.zeros((2, 3))), app.view(np.ones((3, 2))), app.fence()
        done, outputs = app.submit(a, b, wait=ready)
        late = app.view(np.full((2, 3), 2)).get_buffer()
        app.device.queue_copy(late, a.get_buffer(), rt.HalFence(0), ready)
        assert done.wait(60 * SECOND)
        assert app.read(outputs.get_as_object(0, rt.HalBufferView)) == [[6, 6], [6, 6]]
    assert calls(path) == [([[[2] * 3] * 2, [[1] * 2] * 3], [[[6, 6], [6, 6]]])]
    assert jobs.show(path).dispatch_count == 1
    if not live:
        assert iree_replay.replay(path, device="local-task").verdict == "match"


def test_calls_that_run_out_of_order_are_recorded_in_the_order_made(path):
    with iree_replay.capture(path, source=IN_PLACE):
        app = Fenced(IN_PLACE, "main$async")
        held, later = app.view(ONES), app.fence()
        first, _ = app.submit(held, app.view(2 * ONES), wait=later)
        second, _ = app.submit(held, app.view(5 * ONES), wait=rt.HalFence(0))
        assert second.wait(60 * SECOND)
        later.signal()
        assert first.wait(60 * SECOND)
    assert app.read(held) == [10] * 4
    assert [[each[0] for each in call[0]] for call in calls(path)] == [[5, 2], [1, 5]]
    assert iree_replay.replay(path, device="local-task").verdict == "match"


def test_a_call_that_still_waits_when_the_block_ends_runs_later_and_is_missed(path):
    with iree_replay.capture(path):
        app = Fenced(IN_PLACE, "main$async")
        held, later = app.view(ONES), app.fence()
        app.submit(held, app.view(2 * ONES), wait=rt.HalFence(0))
        done, _ = app.submit(held, app.view(2 * ONES), wait=later)
    later.signal()
    assert done.wait(60 * SECOND) and app.read(held) == [4] * 4
    assert "had not run" in limits(path)
    assert iree_replay.replay(path, device="local-task").verdict == "incomplete"


def test_a_failed_wait_fence_fails_the_signal_fence(path):
    with iree_replay.capture(path):
        app = Fenced(IN_PLACE, "main$async")
        never = app.fence()
        done, _ = app.submit(app.view(ONES), app.view(ONES), wait=never)
        never.fail("no input")
        with pytest.raises(RuntimeError, match="no input"):
            done.wait(60 * SECOND)
    assert "wait fence failed" in limits(path)
