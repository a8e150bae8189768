"""The tolerance of outputs whose dispatches were not traced in full."""

import numpy as np
import pytest

import iree_replay
from iree_replay.bundle.reader import BundleReader
from tests.drift.test_no_wrong_match import diff, record
from tests.support import PROGRAMS, normal, record_layers
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")

BESIDE_A_NARROW_SUM = """
func.func @main(%x: tensor<64xf32>, %h: tensor<4096xbf16>) -> (tensor<64xf32>, tensor<bf16>) {
  %c = arith.constant dense<CONSTANT> : tensor<64xf32>
  %y = arith.mulf %x, %c : tensor<64xf32>
  %zero = arith.constant dense<0.0> : tensor<bf16>
  %s = linalg.reduce { arith.addf } ins(%h : tensor<4096xbf16>) outs(%zero : tensor<bf16>)
    dimensions = [0]
  return %y, %s : tensor<64xf32>, tensor<bf16>
}"""


@pytest.mark.parametrize("options", [{"capture": "io"}, {"kernels": "reduction"}])
def test_a_narrow_sum_does_not_loosen_an_output_that_it_does_not_feed(options):
    arguments = normal(64), normal(4096).astype("bfloat16")
    report = diff(BESIDE_A_NARROW_SUM, ("2.0", "2.02"), *arguments, **options)
    assert [each.difference.within_tolerance for each in report.outputs] == [False, True]
    assert report.next_commands == ["iree-replay record ... --capture full"]


MATMUL = """!t = tensor<?x?xf16>
func.func @main(%a: !t, %b: !t) -> !t {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f16
  %m = tensor.dim %a, %c0 : !t
  %n = tensor.dim %b, %c1 : !t
  %empty = tensor.empty(%m, %n) : !t
  %zeros = linalg.fill ins(%zero : f16) outs(%empty : !t) -> !t
  %y = linalg.matmul ins(%a, %b : !t, !t) outs(%zeros : !t) -> !t
  return %y : !t
}"""


@pytest.mark.parametrize("capture", ["stats", "io"])
def test_a_dynamic_sum_is_as_long_as_the_axis_that_it_runs_over(capture):
    def tolerance(rows, depth):
        a, b = (normal(*shape).astype(np.float16) for shape in ((rows, depth), (depth, 8)))
        record("a.ireebundle", MATMUL, a, b, capture=capture, force=True)
        record("b.ireebundle", MATMUL, a * np.float16(1.05), b, capture="io", force=True)
        return iree_replay.diff("a.ireebundle", "b.ireebundle").outputs[0].difference.tolerance

    assert tolerance(4096, 4) < 0.01 and 0.05 < tolerance(4, 2048) < 0.1


SILENT = """util.global private mutable @total = dense<1.0> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>) {
  %c = arith.constant dense<CONSTANT> : tensor<4xf32>
  %old = util.global.load @total : tensor<4xf32>
  %step = arith.mulf %x, %c : tensor<4xf32>
  %new = arith.addf %old, %step : tensor<4xf32>
  util.global.store %new, @total : tensor<4xf32>
  return
}
func.func @read() -> tensor<4xf32> {
  %total = util.global.load @total : tensor<4xf32>
  return %total : tensor<4xf32>
}"""


def test_calls_that_only_change_a_global_are_not_a_match_at_io():
    assert diff(SILENT, ("2.0", "3.0"), normal(4), capture="io").verdict == "incomplete"


ROUTES = """!t = tensor<4xf32>
util.global private mutable @held = dense<1.0> : !t
util.func private @helper(%x: !t) -> !t attributes {inlining_policy = #util.inline.never} {
  %y = math.sin %x : !t
  util.return %y : !t
}
func.func @store(%x: !t) {
  %y = math.cos %x : !t
  util.global.store %y, @held : !t
  return
}
func.func @main(%a: !t, %b: !t, %turns: index) -> (!t, !t, !t, !t) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %called = util.call @helper(%a) : (!t) -> !t
  %held = util.global.load @held : !t
  %looped = scf.for %i = %c0 to %turns step %c1 iter_args(%v = %b) -> !t {
    %next = math.tanh %v : !t
    scf.yield %next : !t
  }
  return %called, %held, %looped, %a : !t, !t, !t, !t
}"""


def feeding(path, function):
    """For each output, the sites that may feed it. Each site here has one result."""
    with BundleReader(path) as bundle:
        outline = bundle.outline(0)
    lineage = next(f.lineage for f in outline.functions if f.signature.name == function)
    masks = [int.from_bytes(bits, "little") for bits in lineage]
    kernels = [outline.kernels[site.kernel] for site in outline.sites]
    return [[each for at, each in enumerate(kernels) if mask >> at & 1] for mask in masks]


def test_an_output_is_followed_through_calls_globals_and_loops(here):
    path = record(here / "a.ireebundle", ROUTES, normal(4), normal(4), 2, capture="io")
    operations = [
        [name for kernel in kernels for name in kernel.operations if name.startswith("math.")]
        for kernels in feeding(path, "main")
    ]
    assert operations == [["math.sin"], ["math.cos"], ["math.tanh"], []]


def test_an_argument_that_pytorch_writes_is_followed(here):
    program = PROGRAMS / "inplace_output_arg.mlir"
    path = record(here / "a.ireebundle", program, normal(4), normal(4), capture="io")
    [[kernel]] = feeding(path, "main")
    assert "arith.mulf" in kernel.operations


def test_a_filter_picks_the_same_work_in_a_build_that_divides_it_differently():
    bundle = record_layers("a.ireebundle", calls=3, dispatches="4")
    tiled = {"compile_flags": "--iree-opt-data-tiling"}
    assert iree_replay.replay(bundle, **tiled).verdict == "match"
    report = iree_replay.replay(bundle, compiler=make_wrapper("cc", "element:softmax"), **tiled)
    assert report.culprits == [4]
