import concurrent.futures
import threading

import ml_dtypes
import numpy as np
import pytest
from iree import runtime as rt
from iree.compiler import ir

import iree_replay
from tests.support import DEVICES, LAYERS, PROGRAMS, layer_weights, normal, record_layers, statuses
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")
SQUARE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.mulf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
X = np.float32([1, 2, 3, 4])


def test_a_program_is_a_path_text_bytes_or_a_module(here):
    (here / "m.mlir").write_text(SQUARE)
    parsed = ir.Module.parse(SQUARE, ir.Context())
    with iree_replay.Recorder("a.ireebundle") as recorder:
        for program in ("m.mlir", here / "m.mlir", SQUARE, SQUARE.encode(), parsed):
            assert np.asarray(recorder.load(program).main(X)).tolist() == [1, 4, 9, 16]
    report = iree_replay.replay("a.ireebundle")
    assert [(each.context, each.status) for each in report.dispatches] == [
        (n, "identical") for n in range(5)
    ]


def test_the_callers_own_device_and_arrays_are_taken():
    device = rt.get_device("local-sync")
    with iree_replay.Recorder("a.ireebundle", device) as recorder:
        result = recorder.load(SQUARE).main(rt.asdevicearray(device, X))
    assert result.numpy().tolist() == [1, 4, 9, 16]
    assert iree_replay.open_bundle("a.ireebundle").environment.device == "local-sync"


def test_the_reader_gives_scopes_labels_and_any_tensor():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(SQUARE)
        with recorder.scope("decode"), recorder.scope("step"):
            y = model.main(X)
        model.main(y)
    with iree_replay.open_bundle("a.ireebundle") as bundle:
        assert [each.scope for each in bundle.scopes] == ["init", "execute", "execute", "deinit"]
        assert [(c.label, c.dispatches) for c in bundle.calls] == [
            ("decode/step", range(1)),
            ("", range(1, 2)),
        ]
        last = bundle.dispatches[-1]
        assert (last.call, last.location) == (1, "module.mlir:2:8")
        assert np.asarray(last.results[0]).tolist() == [1, 16, 81, 256]
        assert last.operands[0].statistics.mean == 7.5 and bundle.calls[0].seconds > 0


def test_a_replay_carries_its_own_result_into_the_next_call():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(SQUARE)
        model.main(model.main(X + 2))
    compiler = make_wrapper("compile", "operator:dispatch")
    iree_replay.replay("a.ireebundle", compiler=compiler, output="b.ireebundle")
    first, second = iree_replay.open_bundle("b.ireebundle").calls
    assert (
        second.arguments[0].numpy().tolist() == first.results[0].numpy().tolist() != [9, 16, 25, 36]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "takes 1 input, but got 0"),
        ((X.astype(np.float64),), "wrong element type"),
        ((X[:3],), "wrong shape"),
        (("text",), "input 0 of main"),
    ],
)
def test_a_wrong_argument_is_refused_and_the_recording_goes_on(arguments, cause):
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(SQUARE)
        with pytest.raises(iree_replay.UsageError, match=cause):
            model.main(*arguments)
        assert model.main([1, 2, 3, 4]).numpy()[3] == 16 and not hasattr(model, "other")
    assert len(iree_replay.open_bundle("a.ireebundle").calls) == 1
    with pytest.raises(iree_replay.UsageError, match="has ended"):
        model.main(X)


def test_an_error_in_the_callers_code_keeps_the_calls_before_it():
    with pytest.raises(ZeroDivisionError), iree_replay.Recorder("a.ireebundle") as recorder:
        recorder.load(SQUARE).main(X)
        raise ZeroDivisionError
    assert iree_replay.replay("a.ireebundle").verdict == "match"


def test_an_error_of_the_callback_comes_out_as_it_is_and_the_bundle_is_no_match():
    def stop(dispatch):
        assert dispatch.operands[0].numpy().tolist() == X.tolist()
        raise ZeroDivisionError

    recorder = iree_replay.Recorder("a.ireebundle", on_dispatch=stop)
    with pytest.raises(ZeroDivisionError), recorder:
        recorder.load(SQUARE).main(X)
    assert iree_replay.replay("a.ireebundle").verdict == "incomplete"


CONVENTIONS = """
func.func @scalars(%a: i32, %b: i64, %c: f32) -> (i32, i64, f32) {
  return %a, %b, %c : i32, i64, f32
}
func.func @lists(%list: !util.list<?>) -> !util.list<?> { return %list : !util.list<?> }
func.func @into(%x: tensor<4xf32>, %out: !hal.buffer {iree.abi.output = 0 : index})
    -> tensor<4xf32> {
  %y = arith.mulf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


@pytest.mark.parametrize("device", DEVICES)
def test_scalars_lists_and_buffers_are_recorded_and_replayed(device):
    with iree_replay.Recorder("a.ireebundle", device) as recorder:
        model = recorder.load(CONVENTIONS)
        assert model.scalars(np.int8(-3), 2**62 + 1, 3) == (-3, 2**62 + 1, 3.0)
        number, (tensor,) = model.lists([7, [X]])
        assert number == 7 and tensor.numpy().tolist() == X.tolist()
        out = recorder.to_device(np.zeros(4, np.float32), raw=True)
        model.into(X, out)
        assert out.numpy().view(np.float32).tolist() == [1, 4, 9, 16]
        assert model.into(X, np.zeros(4, np.float32)).numpy().tolist() == [1, 4, 9, 16]
    report = iree_replay.replay("a.ireebundle")
    assert report.verdict == "match"
    assert [each.name for each in report.outputs][3:7] == [
        "result 0[0]",
        "result 0[1][0]",
        "result 0",
        "argument 1",
    ]


def test_pytorchs_asynchronous_entry_point_changes_its_argument():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model, state = recorder.load(PROGRAMS / "inplace_output_arg.mlir"), recorder.to_device(X)
        model["main$async"](state, X)
        model.main(state, X)
    assert state.numpy().tolist() == [1, 8, 27, 64]
    assert iree_replay.replay("a.ireebundle").verdict == "match"


TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f64": np.float64,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "complex<f32>": np.complex64,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i64": np.int64,
}


def test_every_element_type_goes_through_a_dispatch_unchanged():
    program = "".join(
        f"""func.func @f{at}(%x: tensor<3x2x{name}>) -> tensor<2x3x{name}> {{
          %e = tensor.empty() : tensor<2x3x{name}>
          %y = linalg.transpose ins(%x : tensor<3x2x{name}>) outs(%e : tensor<2x3x{name}>) permutation = [1, 0]
          return %y : tensor<2x3x{name}>
        }}"""  # noqa: E501
        for at, name in enumerate(TYPES)
    )
    arrays = [np.array([[0, 1], [2, -3], [1, 96]]).astype(dtype) for dtype in TYPES.values()]
    arrays[-1][0, 0] = 2**63 - 1
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(program, compile_flags="--iree-input-demote-f64-to-f32=false")
        for at, array in enumerate(arrays):
            model[f"f{at}"](array)
    for dispatch, array in zip(
        iree_replay.open_bundle("a.ireebundle").dispatches, arrays, strict=True
    ):
        stored = dispatch.results[0].numpy()
        assert stored.dtype == array.dtype and np.array_equal(stored.reshape(2, 3), array.T)
    assert set(statuses(iree_replay.replay("a.ireebundle"))) == {"identical"}


def test_contexts_on_several_threads_share_one_bundle():
    together = threading.Barrier(3)
    with iree_replay.Recorder("a.ireebundle") as recorder:

        def work(seed):
            model = recorder.load(LAYERS, parameters={"model": layer_weights(seed)})
            together.wait()
            for call in range(10):
                model.main(normal(8, 64, seed=call))

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
    assert statuses(iree_replay.replay("a.ireebundle")) == ["identical"] * 90


def test_a_live_comparison_stops_at_the_first_divergence():
    comparison = iree_replay.LiveComparison(stop=True)
    record_layers("a.ireebundle", calls=2, on_dispatch=comparison.first)
    compiler = make_wrapper("compile", "element:softmax")
    with pytest.raises(iree_replay.DivergenceError, match="dispatch 1"):
        record_layers("b.ireebundle", calls=2, on_dispatch=comparison.second, compiler=compiler)
    assert comparison.compared == 2 and comparison.difference.mismatched == 1
    assert len(iree_replay.open_bundle("b.ireebundle").dispatches) == 2


def test_a_live_comparison_pairs_healthy_builds_without_alarm():
    comparison = iree_replay.LiveComparison(stop=True)
    record_layers("a.ireebundle", on_dispatch=comparison.first)
    record_layers("b.ireebundle", on_dispatch=comparison.second, flags=["--iree-opt-data-tiling"])
    assert (comparison.compared, comparison.unpaired, comparison.divergence) == (3, 0, None)


def test_the_public_names_are_all_there_and_all_errors_share_a_base():
    public = [getattr(iree_replay, name) for name in iree_replay.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, Exception)]
    assert len(errors) == 8 and all(issubclass(each, iree_replay.Error) for each in errors)
