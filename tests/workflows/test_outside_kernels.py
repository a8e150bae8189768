"""Faults of memory, made real by writing into the device's buffers from outside."""

import itertools

import numpy as np
import pytest

import iree_replay
from iree_replay.options import Build, Capture, Description
from iree_replay.runtime import transfer
from iree_replay.runtime.devices import open_device
from iree_replay.runtime.parameters import Weight, Weights
from iree_replay.values.tensor import Tensor
from iree_replay.workflows.environment import new_header
from iree_replay.workflows.live import Linked, Live
from iree_replay.workflows.recording import Recording
from tests.support import LAYERS, cli, cli_json, layer_weights, normal

pytestmark = pytest.mark.usefixtures("here")
TWICE = """func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %square = arith.mulf %x, %x : tensor<64xf32>
  %apart = util.optimization_barrier %square : tensor<64xf32>
  %y = arith.addf %apart, %x : tensor<64xf32>
  return %y : tensor<64xf32>
}"""


def record_with_a_stray_write(**options):
    def overwrite(dispatch):
        if dispatch.id == 0:
            x._tensor().array[5] = 99

    with iree_replay.Recorder(
        "a.ireebundle", "local-sync", on_dispatch=overwrite, **options
    ) as recorder:
        x = recorder.to_device(normal(64))
        recorder.load(TWICE).main(x)
    return iree_replay.replay("a.ireebundle")


def test_a_value_that_changes_between_its_uses_is_named():
    report = record_with_a_stray_write(trace_operands=True)
    second = report.dispatches[1]
    assert (report.verdict, second.status, second.wrong_side) == ("drift", "differs", "recorded")
    assert "operand 1 changed between its producer and this dispatch" in second.explanation


def test_without_that_option_the_dispatch_is_wrong_in_the_program_but_right_alone():
    second = record_with_a_stray_write().dispatches[1]
    assert (second.status, second.wrong_side, second.reproduces_alone) == (
        "introduced",
        "recorded",
        False,
    )


def test_the_first_dispatch_that_varies_between_runs_is_named(here):
    w1, w2 = (Tensor.from_array(each).data for each in layer_weights().values())
    # It is read once to be stored, then once for each pass.
    varying = itertools.chain([w2] * 3, itertools.repeat(np.roll(w2, 4)))
    weights = Weights(
        "model", (Weight("w1", w1.size, w1.view), Weight("w2", w2.size, varying.__next__))
    )
    device = open_device("local-sync")
    with Recording(here / "a.ireebundle", new_header(Capture(), Description())) as recording:
        linked = Linked.build([LAYERS], [], "local-sync", Build(), Capture(), alone=True)
        linked.weights.append(weights)
        live = Live(recording, device, Build(), "embed")
        live.start(linked).call(
            "module", "main", [transfer.upload(device, Tensor.from_array(normal(8, 64)))]
        )
        live.complete(repeat=2)
    report = cli_json("run", "a.ireebundle", "--repeat=2", expect=1)
    assert [(each["side"], each["id"], each["run"]) for each in report["flaky"]] == [
        ("recorded", 2, 2)
    ]
    assert "dispatch 2" in cli("show", "a.ireebundle", "--all").stdout.partition("Findings")[2]
