"""`record` beside the real `iree-run-module`, on the same command lines."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import iree_replay
from iree_replay.compiler.targets import choose
from iree_replay.compiler.tool import Compiler
from tests.support import LAYERS, PROGRAMS, cli, cli_json, layers_line, statuses

pytestmark = pytest.mark.usefixtures("here")
MATMUL = PROGRAMS / "async_coarse_fences.mlir"
INPUTS = ["--input=2x3xf32=1 2 3 4 5 6", "--input=3x2xf32=[1 0][0 1][1 1]"]
OUT = ["-o", "a.ireebundle"]
LIBRARY = """module @library {
  func.func @twice(%x: tensor<2xf32>) -> tensor<2xf32> {
    %y = arith.addf %x, %x : tensor<2xf32>
    return %y : tensor<2xf32>
  }
}"""
USER = """module @user {
  func.func private @library.twice(tensor<2xf32>) -> tensor<2xf32>
  func.func @main(%x: tensor<2xf32>, %n: i32, %f: f32) -> (tensor<2xf32>, i32, f32) {
    %y = func.call @library.twice(%x) : (tensor<2xf32>) -> tensor<2xf32>
    %z = arith.mulf %y, %x : tensor<2xf32>
    return %z, %n, %f : tensor<2xf32>, i32, f32
  }
}"""


def compiled(text, name="m.vmfb", *flags):
    text = text.read_text() if isinstance(text, Path) else text
    binary = Compiler().compile(text.encode(), "m.mlir", choose("local-task", flags).flags)
    Path(name).write_bytes(binary)
    return name


def stock(*arguments):
    tool = Path(sys.executable).with_name("iree-run-module")
    return subprocess.run([tool, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["--function=main", "--device=local-sync", "--output_max_element_count=3"],
        ["--output=-", "--device_allocator=caching", "--task_topology_group_count=1"],
        ["--output="],
    ],
)
def test_it_prints_what_the_stock_tool_prints(more):
    line = [f"--module={compiled(MATMUL)}", *INPUTS, *more]
    assert cli("record", *line, *OUT).stdout == stock(*line).stdout


@pytest.mark.parametrize(
    "expected",
    [
        ["--expected_output=2x2xf32=4 5 10 11"],
        ["--expected_output=2x2xf32=4 5 10 11.01"],
        ["--expected_output=2x2xf32=4 5 10 11.01", "--expected_f32_threshold=0.02"],
        ["--expected_output=2x2xf32=4 5 10 11.01", "--expected_rtol=0.01"],
        ["--expected_output=2x2xf32=4 5 10 11.00001", "--equality_mode=exact"],
        ["--expected_output=4xf32=4 5 10 11"],
    ],
)
def test_it_judges_expected_outputs_as_the_stock_tool_does(expected):
    line = [f"--module={compiled(MATMUL)}", *INPUTS, *expected]
    code = stock(*line).returncode
    assert cli_json("record", *line, *OUT, expect=code)["expected_match"] is (code == 0)


def test_two_sides_that_agree_are_still_judged_against_the_expected_outputs():
    cli("record", MATMUL, *INPUTS, "--expected_output=2x2xf32=7", *OUT, expect=1)
    report = cli_json("run", "a.ireebundle", expect=1)
    assert (report["outputs_match"], report["expected_match"]) == (True, False)


def test_modules_are_linked_from_a_flagfile_and_stdin():
    flags = [
        f"--module={compiled(LIBRARY, 'the library.vmfb')}",
        "--input=2xf32=1 3",
        "--input=-5",
        "--input=0.5",
    ]
    Path("run.flags").write_text("# A comment\r\n\r\n" + "\r\n".join(flags))
    user = Path(compiled(USER)).read_bytes()
    done = cli("record", "--flagfile=run.flags", "--module=-", *OUT, input=user, text=False)
    assert done.stdout.decode() == stock(*flags, "--module=m.vmfb").stdout
    assert cli_json("run", "a.ireebundle")["verdict"] == "match"


def test_outputs_go_to_files_and_statistics_to_stderr():
    done = cli("record", MATMUL, *INPUTS, "--output=@y.npy", "--print_statistics=true", *OUT)
    assert np.load("y.npy").tolist() == [[4, 5], [10, 11]] and "DEVICE_LOCAL" in done.stderr


def test_runtime_flags_are_recorded_and_applied_again():
    flags = ["--task_topology_group_count=1", "--device_allocator=caching"]
    cli("record", MATMUL, *INPUTS, *flags, *OUT)
    report = cli_json("run", "a.ireebundle", "--drop-flag=device_allocator")
    assert (report["recorded"]["runtime_flags"], report["replayed"]["runtime_flags"]) == (
        flags,
        flags[:1],
    )


def test_a_bare_binary_holds_calls_only_and_says_how_to_get_more():
    done = cli("record", compiled(MATMUL), *INPUTS, *OUT)
    assert "calls only" in done.stderr and "--source" in done.stderr
    report = cli_json("run", "a.ireebundle")
    assert not report["dispatches"] and report["not_compared"]
    assert (
        "no source"
        in cli("run", "a.ireebundle", "--compile-flag=--iree-opt-level=O3", expect=2).stderr
    )


@pytest.mark.vulkan
def test_a_bare_binary_is_refused_on_another_kind_of_device():
    cli("record", compiled(MATMUL), *INPUTS, *OUT)
    assert "compiled for llvm-cpu" in cli("run", "a.ireebundle", "--device=vulkan", expect=2).stderr


def test_a_stock_traced_binary_gives_dispatches(here):
    binary = compiled(LAYERS, "m.vmfb", "--iree-flow-trace-dispatch-tensors")
    cli("record", binary, *layers_line(here)[1:], *OUT)
    assert statuses(cli_json("run", "a.ireebundle")) == ["identical"] * 3


def test_a_binary_with_its_source_is_traced_and_can_be_replayed_either_way():
    cli("record", compiled(MATMUL), "--source", MATMUL, *INPUTS, *OUT)
    for how in ([], ["--stored-binary"]):
        assert statuses(cli_json("run", "a.ireebundle", *how)) == ["identical"]


@pytest.mark.parametrize("text", [LIBRARY, MATMUL.read_text().replace("2x3xf32", "2x3xf16")])
def test_the_source_of_another_program_is_refused(text):
    Path("other.mlir").write_text(text)
    done = cli("record", compiled(MATMUL), "--source=other.mlir", *INPUTS, *OUT, expect=2)
    assert "not the source" in done.stderr


def test_bytecode_is_stored_as_text_and_crlf_and_a_bom_change_nothing():
    tool = Path(sys.executable).with_name("iree-opt")
    subprocess.run([tool, MATMUL, "--emit-bytecode", "-o", "m.mlirbc"], check=True)
    Path("My Model.MLIR").write_bytes(b"\xef\xbb\xbf" + MATMUL.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("m.mlirbc", "My Model.MLIR"):
        assert "[4 5][10 11]" in cli("record", name, *INPUTS, *OUT, "--force").stdout
        assert iree_replay.replay("a.ireebundle").verdict == "match"


def test_repeated_runs_that_agree_are_not_flaky():
    contents = cli_json("record", MATMUL, *INPUTS, "--repeat=3", *OUT)
    assert len(contents["passes"]) == 6 and contents["flaky"] == []
