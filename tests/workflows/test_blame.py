"""Faults are planted below flow level by a real compiler, and blame must name just those."""

import re
import shutil

import numpy as np
import pytest

import iree_replay
from tests.bundle.builders import edited
from tests.support import DEVICES, LAYERS, PROGRAMS, layer_weights, normal, record_layers, statuses
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


def record(program, *arguments, path="a.ireebundle", device="local-task", flags=(), **options):
    with iree_replay.Recorder(path, device, **options) as recorder:
        recorder.load(program, compile_flags=flags).main(*arguments)
    return path


def blamed(report):
    found = (report.dispatches[each] for each in report.culprits)
    return [(each.id, each.wrong_side, each.reproduces_alone) for each in found]


@pytest.mark.parametrize("fault", ["operator", "constant", "f16-accumulate", "element", "nan"])
def test_a_fault_of_the_replayed_side_is_named_and_the_rest_inherit_it(fault):
    compiler = make_wrapper("compile", f"{fault}:dispatch_0")
    report = iree_replay.replay(record_layers("a.ireebundle"), compiler=compiler)
    assert report.verdict == "drift" and blamed(report) == [(0, "replayed", True)]
    assert set(statuses(report)[1:]) <= {"inherited", "close"}
    assert report.kernels[0].referee.recorded.within_tolerance


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_of_a_compiler_that_is_absent_is_unconfirmed(device):
    compiler = make_wrapper("compile", "constant:softmax")
    report = iree_replay.replay(record_layers("a.ireebundle", device, compiler=compiler))
    assert blamed(report) == [(1, "recorded", None)]
    assert "unconfirmed" in report.dispatches[1].explanation
    assert "iree-replay extract a.ireebundle --dispatch 1" in report.dispatches[1].explanation


def test_two_faults_are_found_in_one_pass_and_repeats_are_grouped():
    compiler = make_wrapper("compile", "nan:dispatch_0", "element:dispatch_2")
    report = iree_replay.replay(record_layers("a.ireebundle", calls=2), compiler=compiler)
    assert report.culprits == [0, 2, 3, 5]
    assert [kernel.ids for kernel in report.kernels] == [[0, 3], [2, 5]]


def test_fail_fast_stops_at_the_first_culprit_and_says_what_it_left():
    compiler = make_wrapper("compile", "nan:dispatch_0", "element:dispatch_2")
    report = iree_replay.replay(record_layers("a.ireebundle"), compiler=compiler, fail_fast=True)
    assert statuses(report) == ["introduced", "unpaired", "unpaired"]
    assert any("--fail-fast" in gap.reason for gap in report.not_compared)


def test_a_kernel_that_is_wrong_only_in_the_program_points_outside_kernels():
    compiler = make_wrapper("compile", "operator:dispatch_0", "element:dispatch_2", only="program")
    report = iree_replay.replay(record_layers("a.ireebundle"), compiler=compiler)
    assert blamed(report) == [(0, "replayed", False), (2, "replayed", False)]
    assert "scheduling, memory or the driver" in report.dispatches[2].explanation


def test_a_fault_that_tracing_hides_is_drift_and_its_kernel_is_tried_alone():
    compiler = make_wrapper("compile", "element:softmax", only="untraced")
    report = iree_replay.replay(record_layers("a.ireebundle"), compiler=compiler)
    assert (report.verdict, report.tracing_changed_result) == ("drift", True)
    assert blamed(report) == [(1, "replayed", True)]


def test_a_fault_that_only_the_traced_build_has_is_no_match():
    compiler = make_wrapper("compile", "element:softmax", only="traced")
    report = iree_replay.replay(record_layers("a.ireebundle"), compiler=compiler)
    assert report.outputs_match and report.tracing_changed_result and report.verdict == "drift"


CANCELLED = """
#all = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
func.func @main(%x: tensor<8x32xf32>, %b: tensor<8xf32>) -> tensor<8x32xf32> {
  %e = tensor.empty() : tensor<8x32xf32>
  %biased = linalg.generic {indexing_maps = [#all, #row, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x, %b : tensor<8x32xf32>, tensor<8xf32>) outs(%e : tensor<8x32xf32>) {
  ^bb0(%value: f32, %bias: f32, %out: f32):
    %sum = arith.addf %value, %bias : f32
    linalg.yield %sum : f32
  } -> tensor<8x32xf32>
  %apart = util.optimization_barrier %biased : tensor<8x32xf32>
  %p = linalg.softmax dimension(1) ins(%apart : tensor<8x32xf32>) outs(%e : tensor<8x32xf32>) -> tensor<8x32xf32>
  return %p : tensor<8x32xf32>
}
"""  # noqa: E501


def test_an_error_that_cancels_out_is_still_drift_unless_only_outputs_count():
    compiler = make_wrapper("compile", "bias-sign:dispatch_0")
    bundle = record(CANCELLED, normal(8, 32), normal(8))
    report = iree_replay.replay(bundle, compiler=compiler)
    assert (report.verdict, report.outputs_match, report.culprits) == ("drift", True, [0])
    assert iree_replay.replay(bundle, compiler=compiler, outputs_only=True).verdict == "match"


def test_an_integer_fault_in_a_loop_is_judged_by_another_backend():
    bundle = record(PROGRAMS / "loop_integer_scalar_arg.mlir", np.int32([1, 2, 3, 4]), 3)
    report = iree_replay.replay(bundle, compiler=make_wrapper("compile", "element:dispatch_1"))
    assert statuses(report) == ["identical", *["introduced"] * 3, "inherited"]
    assert blamed(report)[0] == (1, "replayed", True)
    assert "VMVX" in report.kernels[0].referee.method


def test_a_fault_in_an_initializer_is_not_blamed_on_the_calls():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        flags = ["--iree-opt-const-eval=false"]
        recorder.load(PROGRAMS / "mutable_global_initializer.mlir", compile_flags=flags).step(
            normal(4)
        )
    report = iree_replay.replay(
        "a.ireebundle", compiler=make_wrapper("compile", "element:initializer")
    )
    assert statuses(report) == ["introduced", "inherited"] and report.dispatches[0].scope == "init"


SCALED = """
func.func @main(%x: tensor<?x4xf32>, %gain: f32) -> (tensor<?x4xf32>, tensor<?x4xf32>) {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  %e = tensor.empty(%rows) : tensor<?x4xf32>
  %r:2 = linalg.generic {iterator_types = ["parallel", "parallel"], indexing_maps = [
      affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>]}
      ins(%x : tensor<?x4xf32>) outs(%e, %e : tensor<?x4xf32>, tensor<?x4xf32>) {
  ^bb0(%value: f32, %a: f32, %b: f32):
    %scaled = arith.mulf %value, %gain : f32
    %shifted = arith.addf %scaled, %gain : f32
    linalg.yield %scaled, %shifted : f32, f32
  } -> (tensor<?x4xf32>, tensor<?x4xf32>)
  return %r#0, %r#1 : tensor<?x4xf32>, tensor<?x4xf32>
}
"""


def test_a_kernel_with_dynamic_shapes_a_float_scalar_and_two_results_runs_alone():
    bundle = record(SCALED, normal(5, 4), -2.5)
    report = iree_replay.replay(bundle, compiler=make_wrapper("compile", "operator:dispatch"))
    assert blamed(report) == [(0, "replayed", True)]


def test_a_fault_is_found_under_data_tiling():
    bundle = record_layers("a.ireebundle", flags=["--iree-opt-data-tiling"])
    report = iree_replay.replay(bundle, compiler=make_wrapper("compile", "constant:softmax"))
    assert [report.dispatches[at].name for at in report.culprits] == [report.kernels[0].name]
    assert "softmax" in report.kernels[0].name and blamed(report)[0][1] == "replayed"


@pytest.mark.parametrize("flag", ["--iree-opt-level=O3", "--iree-opt-data-tiling"])
def test_another_build_is_paired_and_only_its_fault_is_named(flag):
    bundle = record_layers("a.ireebundle")
    healthy = iree_replay.replay(bundle, compile_flags=flag)
    assert healthy.verdict == "match" and "unpaired" not in statuses(healthy)
    report = iree_replay.replay(
        bundle, compile_flags=flag, compiler=make_wrapper("compile", "element:softmax")
    )
    assert blamed(report) == [(1, "replayed", True)]


def test_diff_names_the_one_dispatch_whose_constant_differs():
    def variant(path, constant):
        added = f"""%c = arith.constant dense<{constant}> : tensor<8x16xf32>
          %apart = util.optimization_barrier %y : tensor<8x16xf32>
          %sum = arith.addf %apart, %c : tensor<8x16xf32>
          %again = util.optimization_barrier %sum : tensor<8x16xf32>
          %out = arith.mulf %again, %again : tensor<8x16xf32>
          return %out"""
        with iree_replay.Recorder(path) as recorder:
            text = LAYERS.read_text().replace("return %y", added)
            recorder.load(text, parameters={"model": layer_weights()}).main(normal(8, 64))
        return path

    report = iree_replay.diff(variant("a.ireebundle", 1.0), variant("b.ireebundle", 1.25))
    assert statuses(report) == [*["identical"] * 3, "introduced", "differs"]
    assert report.dispatches[3].max_abs_error == pytest.approx(0.25, rel=1e-5)
    assert report.dispatches[3].wrong_side is None


CHAOS = """
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %steps = arith.constant 60 : index
  %two = arith.constant dense<1.9> : tensor<64xf32>
  %one = arith.constant dense<1.0> : tensor<64xf32>
  %end = scf.for %i = %c0 to %steps step %c1 iter_args(%y = %x) -> tensor<64xf32> {
    %square = arith.mulf %y, %y : tensor<64xf32>
    %scaled = arith.mulf %square, %two : tensor<64xf32>
    %next = arith.subf %one, %scaled : tensor<64xf32>
    scf.yield %next : tensor<64xf32>
  }
  return %end : tensor<64xf32>
}
"""


def test_rounding_that_grows_has_amplifiers_and_no_culprit():
    vmvx = ["--iree-hal-local-target-device-backends=vmvx"]
    bundle = record(CHAOS, np.linspace(-0.9, 0.9, 64, dtype=np.float32), flags=vmvx)
    report = iree_replay.replay(bundle, drop_flags="iree-hal-local-target-device-backends")
    if report.outputs[0].difference.identical:
        pytest.skip("this CPU has no fused multiply-add, so both backends round alike")
    assert (report.verdict, report.culprits) == ("drift", [])
    assert report.amplifiers and all(report.dispatches[at].gain > 1 for at in report.amplifiers)


PARTLY = """
func.func @main(%x: tensor<4xf32>) -> tensor<4096xf32> {
  %square = arith.mulf %x, %x : tensor<4xf32>
  %e = tensor.empty() : tensor<4096xf32>
  %y = tensor.insert_slice %square into %e[0] [4] [2] : tensor<4xf32> into tensor<4096xf32>
  return %y : tensor<4096xf32>
}
"""


@pytest.mark.parametrize("device", DEVICES)
def test_undefined_elements_never_count_but_the_others_do(device):
    with iree_replay.Recorder("a.ireebundle", device) as recorder:
        model = recorder.load(PARTLY)
        for call in range(4):
            recorder.to_device(normal(4096, seed=call))  # Leaves other bytes in freed memory.
            model.main(normal(4, seed=call))
    assert iree_replay.replay("a.ireebundle").verdict == "match"
    report = iree_replay.replay(
        "a.ireebundle", compiler=make_wrapper("compile", "operator:dispatch_0")
    )
    assert not report.outputs_match and len(report.culprits) == 4


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_a_healthy_narrow_model_has_no_culprit(element):
    dtype = {"f16": np.float16, "bf16": pytest.importorskip("ml_dtypes").bfloat16}[element]
    weights = {name: each.astype(dtype) for name, each in layer_weights().items()}
    with iree_replay.Recorder("a.ireebundle") as recorder:
        # IREE's softmax does not link in f16.
        text = re.sub(r"linalg.softmax.*", "math.tanh %h : tensor<8x32xf32>", LAYERS.read_text())
        model = recorder.load(text.replace("f32", element), parameters={"model": weights})
        model.main(normal(8, 64).astype(dtype))
    for flag in ("--iree-opt-data-tiling", "--iree-llvmcpu-target-cpu=generic"):
        assert iree_replay.replay("a.ireebundle", compile_flags=flag).verdict == "match"


def test_a_culprit_that_only_the_replayed_build_has_is_named_through_another():
    split = "--iree-dispatch-creation-split-matmul-reduction=4"
    compiler = make_wrapper("compile", "element:dispatch_0")
    report = iree_replay.replay(
        record_layers("a.ireebundle"), compiler=compiler, compile_flags=split
    )
    assert blamed(report) == [(0, "replayed", True)]
    assert report.dispatches[0].stands_for == report.replayed_only[0].id


def test_the_next_command_keeps_the_tolerance():
    compiler = make_wrapper("compile", "constant:softmax")
    report = iree_replay.replay(record_layers("a.ireebundle"), compiler=compiler, atol=0)
    assert report.tolerance == "atol 0" and " --atol=0 " in report.next_commands[0]


def test_confirming_the_recorded_side_applies_no_flag_that_needs_consent(here):
    flag, compiler = "iree-hal-dump-executable-sources-to", make_wrapper("compile", "nan:softmax")
    path = record_layers(here / "a.ireebundle", flags=[f"--{flag}=dumped"], compiler=compiler)
    shutil.rmtree("dumped")
    # As if the installed compiler had made the fault, so that blame may rebuild that side.
    path = edited(path, here / "b.ireebundle", lambda record: record.pop("custom_compiler", None))
    report = iree_replay.replay(path, drop_flags=flag)
    assert blamed(report) == [(1, "recorded", None)] and not (here / "dumped").exists()
    assert flag in report.dispatches[1].explanation
