import numpy as np
import pytest

import iree_replay
from iree_replay.drift.timings import Timing
from tests.support import cli, cli_json, record_layers
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")
BRIEFLY = "--warmup=1", "--repeat=2"


def figures(entries, key, device=0):
    return [each["figures"][device][key] for each in entries]


def test_the_spread_ignores_an_outlier():
    assert Timing.of([4, 1, 100, 2, 3]) == Timing(median=3, spread=2, minimum=1, maximum=100)


def test_devices_stand_side_by_side_and_an_absent_one_costs_only_its_column():
    record_layers("a.ireebundle", calls=2)
    devices = "--device=abacus", "--device=local-sync"
    done = cli("bench", "a.ireebundle", *devices, *BRIEFLY, expect=2)
    assert "unknown device" in done.stdout and done.stdout.count("identical") == 3
    found = cli_json("bench", "a.ireebundle", *devices, *BRIEFLY, expect=2)
    assert [each["executions"] for each in found["kernels"]] == [2, 2, 2]
    assert figures(found["calls"], "time") == [None, None]
    assert all(each["median"] > 0 for each in figures(found["calls"], "time", 1))
    assert sum(figures(found["kernels"], "share", 1)) == pytest.approx(1)


def test_a_kernel_that_crashes_costs_only_itself_and_a_wrong_one_is_marked():
    compiler = make_wrapper("compile", "crash:dispatch_0", "constant:softmax")
    found = cli_json("bench", record_layers("a.ireebundle"), f"--compiler={compiler}", expect=3)
    assert figures(found["calls"], "status") == ["failed"]
    assert figures(found["kernels"], "status") == ["failed", "differs", "identical"]
    assert [bool(each) for each in figures(found["kernels"], "time")] == [False, True, True]
    assert figures(found["kernels"], "wrong_side") == [None, "replayed", None]


def test_a_right_kernel_is_not_blamed_for_a_wrong_recording():
    record_layers("a.ireebundle", compiler=make_wrapper("compile", "constant:softmax"))
    assert "; the recording is wrong" in cli("bench", "a.ireebundle", *BRIEFLY, expect=1).stdout


def test_a_call_that_does_not_compile_has_not_failed_on_the_device():
    line = "bench", record_layers("a.ireebundle", capture="io"), "--compile-flag=--iree-no-such"
    found = cli_json(*line, expect=2)
    assert figures(found["calls"], "status") == [None]
    assert "iree-no-such" in figures(found["calls"], "problem")[0]


def test_the_notes_say_what_the_bundle_lacks_and_that_a_time_includes_tracing():
    flags = ["--iree-flow-trace-dispatch-tensors"]
    record_layers("a.ireebundle", flags=flags, kernels="softmax")
    lacks, traced = cli_json("bench", "a.ireebundle", *BRIEFLY)["notes"]
    assert "filters" in lacks and "tracing" in traced


ONLY_ONCE = """
util.global private mutable @calls = 0 : i32
func.func @main(%view: !hal.buffer_view) -> !hal.buffer_view {
  %c0 = arith.constant 0 : index
  %one = arith.constant 1 : i32
  %x = hal.tensor.import %view : !hal.buffer_view -> tensor<4xi32>
  %first = tensor.extract %x[%c0] : tensor<4xi32>
  %calls = util.global.load @calls : i32
  %fresh = arith.cmpi eq, %first, %calls : i32
  cf.assert %fresh, "the state or the argument is left over from another run"
  %next = arith.addi %calls, %one : i32
  util.global.store %next, @calls : i32
  %ones = arith.constant dense<1> : tensor<4xi32>
  %sum = arith.addi %x, %ones : tensor<4xi32>
  %y = hal.tensor.alias %sum : tensor<4xi32> to %view : !hal.buffer_view
  %out = hal.tensor.export %y : tensor<4xi32> -> !hal.buffer_view
  return %out : !hal.buffer_view
}
"""


def test_each_repetition_starts_from_the_recorded_state_and_arguments():
    with iree_replay.Recorder("a.ireebundle", capture="io") as recorder:
        model = recorder.load(ONLY_ONCE)
        for call in range(2):
            model.main(np.full(4, call, np.int32))
        with pytest.raises(iree_replay.Error, match="left over"):
            model.main(np.zeros(4, np.int32))
    found = cli_json("bench", "a.ireebundle", *BRIEFLY)
    assert [bool(each) for each in figures(found["calls"], "time")] == [True, True, False]
    assert found["kernels"] == [] and "--capture full" in found["notes"][0]
