"""Small programs, each of a kind of trouble that IREE's users have reported."""

import numpy as np
import pytest

import iree_replay
from tests.support import PROGRAMS, cli, cli_json, statuses

pytestmark = pytest.mark.usefixtures("here")
TILING = "--compile-flag=--iree-opt-data-tiling"


def record(name, *inputs, flags=(), expect=0):
    arguments = [f"--input={each}" for each in inputs]
    return cli(
        "record", PROGRAMS / f"{name}.mlir", *arguments, *flags, "-o", "a.ireebundle", expect=expect
    )


def health(report, side="recorded"):
    return {each["kind"]: each for each in report["health"] if each["side"] == side}


def test_an_asynchronous_function_gets_its_fences_and_they_are_not_inputs():
    flags = ["--compile-flag=--iree-execution-model=async-external"]
    done = record("async_coarse_fences", "2x3xf32=1 2 3 4 5 6", "3x2xf32=1 0 0 1 1 1", flags=flags)
    assert "2x2xf32=[4 5][10 11]" in done.stdout
    assert len(iree_replay.open_bundle("a.ireebundle").calls[0].arguments) == 2
    assert statuses(cli_json("run", "a.ireebundle")) == ["identical"]


def test_an_all_zero_result_is_called_out():
    done = record("async_coarse_fences", "2x3xf32=1", "3x2xf32=1 1 -1 -1 0 0")
    assert "All zero: dispatch 0" in done.stderr


def test_data_tiled_matmuls_pair_with_plain_ones():
    done = record("data_tiling", "5x7xf32=0.5", "7x9xf32=2", "9x3xf32=0.25", flags=[TILING])
    assert done.stdout.count("15.75") == 15
    report = cli_json("run", "a.ireebundle", "--drop-flag=iree-opt-data-tiling")
    matmuls = [each for each in report["dispatches"] if "matmul" in each["name"]]
    assert [each["difference"]["type"] for each in matmuls] == ["5x9xf32", "5x3xf32"]
    assert {each["status"] for each in matmuls} == {"identical"}


def test_f16_accumulation_is_blamed_on_the_matmul_of_the_default_build():
    record("f16_accumulate_dynamic", "3x4096xf16=0.1", "4096x2xf16=1")
    assert statuses(cli_json("run", "a.ireebundle")) == ["identical"] * 2
    report = cli_json("run", "a.ireebundle", TILING, expect=1)
    assert statuses(report) == ["introduced", "inherited"]
    matmul, kernel = report["dispatches"][0], report["kernels"][0]
    assert (matmul["wrong_side"], matmul["reproduces_alone"]) == ("recorded", True)
    assert "inputs were identical" in matmul["explanation"]
    assert kernel["accumulates_in"] == "f16" and "linalg.matmul" in kernel["source_line"]
    worst = kernel["worst_elements"][0]
    assert (worst["recorded"], worst["replayed"], worst["referee"]) == ("256", "409.5", "409.5")


def test_an_f8_overflow_is_reported_even_when_both_runs_agree():
    done = record("f8_overflow_nan", "4xbf16=1 -3 20 30", "4xbf16=2 4 12 16")
    assert "4xf8E4M3FNUZ=2 -12 240 NAN" in done.stdout and "First NaN: dispatch 0" in done.stderr
    report = cli_json("run", "a.ireebundle")
    for side in ("recorded", "replayed"):
        nan = health(report, side)["nan"]
        assert (nan["id"], nan["position"], nan["count"]) == (0, [3], 1)


def test_the_first_infinity_is_listed_apart_from_the_first_nan():
    record("i1_mask_inf_nan", "2x3xf32=1 2 3 4 5 6", "2x3xi1=01 00 01 00 00 00")
    report = cli_json("run", "a.ireebundle")
    found = health(report)
    assert found["inf"]["id"] < found["nan"]["id"]
    assert (found["nan"]["position"], found["nan"]["count"]) == ([1, 0], 3)


def test_packed_integers_are_unpacked_and_compared_exactly():
    done = record("i4_packed", "8xi4=10 32 54 76", "8xf32=0.5")
    assert "8xf32=3.5 3 2.5 2 1.5 1 0.5 0" in done.stdout
    first = iree_replay.open_bundle("a.ireebundle").dispatches[0]
    assert first.operands[0].numpy().tolist() == list(range(8))
    assert first.results[0].numpy().tolist() == list(range(7, -1, -1))
    assert set(statuses(cli_json("run", "a.ireebundle"))) == {"identical"}


def test_an_argument_changed_in_place_is_what_gets_compared():
    record("inplace_output_arg", "4xf32=1 2 3 4", "4xf32=10")
    call = iree_replay.open_bundle("a.ireebundle").calls[0]
    assert call.arguments[0].numpy().tolist() == [1, 2, 3, 4]
    assert call.changed_arguments[0].numpy().tolist() == [10, 20, 30, 40]
    assert [each["name"] for each in cli_json("run", "a.ireebundle")["outputs"]] == ["argument 0"]


def test_each_iteration_of_a_loop_is_an_occurrence():
    done = record("loop_integer_scalar_arg", "4xi32=1 2 3 4", "3")
    assert "4xi32=-5904193 -609458838 -994066698 1281836216" in done.stdout
    report = cli_json("run", "a.ireebundle", "--device", "local-sync")
    places = [(each["site"], each["occurrence"]) for each in report["dispatches"]]
    assert places == [(0, 0), (1, 0), (1, 1), (1, 2), (2, 0)]
    assert iree_replay.open_bundle("a.ireebundle").calls[0].arguments[1] == 3


def test_state_in_a_global_is_carried_through_every_call():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        program = PROGRAMS / "mutable_global_initializer.mlir"
        model = recorder.load(program, compile_flags=["--iree-opt-const-eval=false"])
        results = [model.step(np.float32([1, 2, 3, 4])).numpy().tolist() for _ in range(3)]
    assert results == [[10, 11, 12, 13], [11, 13, 15, 17], [12, 15, 18, 21]]
    report = iree_replay.replay("a.ireebundle")
    assert report.verdict == "match" and len(report.outputs) == 3
    places = [(each.scope, each.call) for each in report.dispatches]
    assert places == [("init", None), ("execute", 0), ("execute", 1), ("execute", 2)]


def test_empty_and_zero_dimensional_tensors_record_and_replay():
    done = record("zero_elements", "0x3xf32=")
    assert "0x3xf32=\n" in done.stdout and "\nf32=0\n" in done.stdout
    report = cli_json("run", "a.ireebundle")
    assert [each["difference"]["type"] for each in report["outputs"]] == ["0x3xf32", "f32"]
