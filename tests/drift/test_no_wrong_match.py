"""Two programs that differ must never match, whatever else in them loosens the tolerance."""

import numpy as np
import pytest

import iree_replay
from iree_replay.bundle.reader import BundleReader
from iree_replay.drift import ruling
from iree_replay.drift.tolerance import own_allowance
from iree_replay.options import Tolerance
from iree_replay.workflows.blame.alone import inputs_of, results_of
from iree_replay.workflows.blame.referee import Referee
from tests.support import normal
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


def record(path, program, *arguments, flags=(), **options):
    with iree_replay.Recorder(path, **options) as recorder:
        recorder.load(program, compile_flags=flags).main(*arguments)
    return path


def diff(program, constants, *arguments, **options):
    paths = "a.ireebundle", "b.ireebundle"
    for path, constant in zip(paths, constants, strict=True):
        record(path, program.replace("CONSTANT", constant), *arguments, **options)
    return iree_replay.diff(*paths)


SCALE = """
  %c = arith.constant dense<CONSTANT> : tensor<64xf32>
  %y = arith.mulf %x, %c : tensor<64xf32>"""
MIXED = f"""func.func @main(%x: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xbf16>) {{ {SCALE}
  %narrow = arith.truncf %y : tensor<64xf32> to tensor<64xbf16>
  return %y, %narrow : tensor<64xf32>, tensor<64xbf16>
}}"""


def test_a_narrow_result_does_not_loosen_a_wide_one_of_the_same_kernel():
    report = diff(MIXED, ("2.0", "2.002"), normal(64))
    assert len(report.dispatches) == 1 and report.culprits == [0]
    assert [each.difference.within_tolerance for each in report.outputs] == [False, True]


def test_a_function_that_is_never_called_loosens_nothing():
    program = MIXED.replace("@main", "@other").replace("truncf %y", "truncf %x")
    program += f"func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {{ {SCALE}"
    program += "\n%z = math.absf %y : tensor<64xf32>\nreturn %z : tensor<64xf32> }"
    assert diff(program, ("2.0", "2.02"), normal(64), capture="io").verdict == "drift"


ROW_SUMS = """func.func @main(%x: tensor<?x?xf16>) -> tensor<?xf16> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f16
  %gain = arith.constant CONSTANT : f16
  %rows = tensor.dim %x, %c0 : tensor<?x?xf16>
  %empty = tensor.empty(%rows) : tensor<?xf16>
  %zeros = linalg.fill ins(%zero : f16) outs(%empty : tensor<?xf16>) -> tensor<?xf16>
  %y = linalg.reduce ins(%x : tensor<?x?xf16>) outs(%zeros : tensor<?xf16>) dimensions = [1]
    (%value: f16, %sum: f16) {
      %term = arith.mulf %value, %gain : f16
      %next = arith.addf %term, %sum : f16
      linalg.yield %next : f16
    }
  return %y : tensor<?xf16>
}"""


def test_many_short_dynamic_sums_are_not_taken_for_a_long_one():
    assert diff(ROW_SUMS, ("2.0", "2.1"), np.ones((20_000, 4), np.float16)).culprits == [0]


def test_a_later_narrow_kernel_does_not_hide_what_tracing_changes():
    program = MIXED.replace("CONSTANT", "3.0").replace(
        "%narrow = arith.truncf %y",
        "%apart = util.optimization_barrier %y : tensor<64xf32>\n%narrow = arith.truncf %apart",
    )
    compiler = make_wrapper("compile", "constant:dispatch_0", only="untraced")
    report = iree_replay.replay(record("a.ireebundle", program, normal(64)), compiler=compiler)
    assert report.tracing_changed_result and report.culprits == [0]


def test_other_arguments_in_a_later_call_are_pointed_out():
    for path, seed in (("a.ireebundle", 1), ("b.ireebundle", 2)):
        with iree_replay.Recorder(path) as recorder:
            model = recorder.load(MIXED.replace("CONSTANT", "2.0"))
            model.main(normal(64))
            model.main(normal(64, seed=seed))
    report = iree_replay.diff("a.ireebundle", "b.ireebundle")
    assert report.notes == ["The two sides gave call 1 different arguments."]


ATTENTION = """!t = tensor<2x256x32xf16>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %scale = arith.constant CONSTANT : f16
  %empty = tensor.empty() : !t
  %y = iree_linalg_ext.attention <indexing_maps = [
      affine_map<(b, m, n, k, l) -> (b, m, k)>, affine_map<(b, m, n, k, l) -> (b, l, k)>,
      affine_map<(b, m, n, k, l) -> (b, l, n)>, affine_map<(b, m, n, k, l) -> ()>,
      affine_map<(b, m, n, k, l) -> (b, m, n)>]>
    ins(%q, %k, %v, %scale : !t, !t, !t, f16) outs(%empty : !t) {
    ^bb0(%score: f32):
      iree_linalg_ext.yield %score : f32
    } -> !t
  return %y : !t
}"""


def heads(gain=1):
    q, k, v = normal(3, 2, 256, 32)
    return [each.astype(np.float16) for each in (gain * q, gain * k, v)]


def test_narrow_attention_is_not_taken_for_one_long_narrow_sum():
    report = diff(ATTENTION, ("0.175", "0.176"), *heads())
    assert report.culprits == [0] and report.dispatches[0].difference.scaled_error < 0.1


def test_the_referee_allows_for_sharp_attention_scores_and_little_more(here):
    path = record(here / "a.ireebundle", ATTENTION.replace("CONSTANT", "0.176"), *heads(gain=4))
    with BundleReader(path) as bundle:
        ran, referee = bundle.execution(0), Referee("recorded", bundle, (), {})
        inputs, results, own = inputs_of(bundle, ran), results_of(bundle, ran), own_allowance(ran)
        answer = next(referee.answers(ran, inputs))
        allowance = referee.allowance(ran, inputs, answer, own)
    error = ruling.compare(ruling.rounded(answer.results, results), results, Tolerance(), own)
    assert own < error.scaled_error < allowance < 0.1
