"""A repro must fail under the faulty compiler and pass under the sound one, with stock tools."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import iree_replay
from iree_replay.compiler.tool import Compiler
from iree_replay.runtime import native, transfer
from iree_replay.runtime.devices import open_device
from iree_replay.values.tensor import Tensor
from tests.support import PROGRAMS, cli, cli_json, layers_line, normal, record_layers
from tests.workflows import applications
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


def extract(*options, bundle="a.ireebundle"):
    return cli_json("extract", bundle, "-o", "repro", *options)


def run(compiler=None, folder="repro"):
    """Runs the script from elsewhere, with nothing but the two tools on the PATH."""
    tools = Path("faulty tools" if compiler else "sound tools").absolute()
    tools.mkdir()
    (tools / "iree-compile").symlink_to(compiler or Compiler().path)
    (tools / "iree-run-module").symlink_to(native.tool("iree-run-module"))
    script = f"../{folder}/run.sh"
    return subprocess.run([script], cwd=tools, env={"PATH": tools}, capture_output=True, text=True)


def assert_passes(folder="repro"):
    done = run(folder=folder)
    assert done.returncode == 0 and "[SUCCESS]" in done.stdout, done.stdout + done.stderr


def assert_fails(compiler, folder="repro"):
    done = run(compiler, folder)
    assert done.returncode == 1 and "[FAILED]" in done.stdout, done.stdout + done.stderr


def record(program, *arguments, flags=(), **options):
    with iree_replay.Recorder("a.ireebundle", **options) as recorder:
        recorder.load(program, compile_flags=flags).main(*arguments)


def test_a_dispatch_of_the_recorded_side_fails_until_its_compiler_is_mended(here):
    compiler = make_wrapper("compile", "constant:softmax")
    record_layers("a.ireebundle", compiler=compiler)
    made = extract("--dispatch=1")
    assert (made["side"], made["expected_from"], made["fails"]) == ("recorded", "replayed", False)
    assert "Run it with the recording's" in made["warnings"][0]
    text = (here / "repro" / "README.md").read_text()
    assert "linalg.softmax" in text and Compiler().version in text and str(here) not in text
    (here / "repro").rename("moved away")
    assert_fails(compiler, "moved away")
    assert_passes("moved away")


def test_a_fault_that_only_the_program_has_needs_the_whole_run_with_its_weights(here):
    cli("record", *layers_line(here), "--parameter-policy=reference", "-o", "a.ireebundle")
    (here / "weights.safetensors").rename("moved.safetensors")
    compiler = make_wrapper("compile", "constant:softmax", only="program")
    options = f"--compiler={compiler}", "--parameters=model=moved.safetensors"
    made = extract(*options, "--dispatch=1")
    assert made["fails"] is False and "leave out --dispatch" in made["warnings"][0]
    made = extract(*options, "--force")
    assert (made["side"], made["expected_from"], made["fails"]) == ("replayed", "recorded", True)
    (here / "moved.safetensors").unlink()
    assert_passes()


def test_the_next_line_of_a_report_gives_a_failing_repro_as_it_stands(here):
    cli("record", *layers_line(here), "--parameter-policy=reference", "-o", "a.ireebundle")
    (here / "weights.safetensors").rename("it's moved.safetensors")
    python = here / "other python"
    python.write_text(f'#!/bin/sh\necho >> uses\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    options = "--compiler", make_wrapper("compile", "constant:softmax"), "--python", python
    weights = "--parameters=model=it's moved.safetensors"
    report = cli_json("run", "a.ireebundle", *options, weights, expect=1)
    made = cli_json(*shlex.split(report["next_commands"][0])[1:])
    assert (made["dispatch"], made["side"], made["fails"]) == (1, "replayed", True)
    # The replay of `run`, that of `extract`, and the trial of the repro.
    assert (here / "uses").read_text() == "\n" * 3


SCALED = """
func.func @main(%x: tensor<?xf32>, %gain: f32) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %e = tensor.empty(%n) : tensor<?xf32>
  %gains = linalg.fill ins(%gain : f32) outs(%e : tensor<?xf32>) -> tensor<?xf32>
  %y = arith.mulf %x, %gains : tensor<?xf32>
  return %y : tensor<?xf32>
}
"""


def test_where_both_sides_are_wrong_a_dispatch_expects_the_referee(here):
    x = normal(5)
    record(SCALED, x, -2.5, compiler=make_wrapper("first", "operator:dispatch"))
    compiler = f"--compiler={make_wrapper('second', 'element:dispatch')}"
    assert (
        "--dispatch 0" in cli("extract", "a.ireebundle", "-o", "repro", compiler, expect=2).stderr
    )
    assert not list(here.glob("*repro*")) + list(here.glob(".iree*"))
    made = extract(compiler, "--dispatch=0")
    assert (made["wrong_side"], made["expected_from"], made["fails"]) == ("both", "referee", True)
    assert np.fromfile("repro/expected_0.bin", np.float32).tolist() == (x * -2.5).tolist()
    assert_passes()


AWKWARD = """
util.global private mutable @total = dense<1.0> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>, %z: tensor<2xcomplex<f32>>, %out: !hal.buffer {iree.abi.output = 0 : index})
    -> (tensor<4xf32>, f32, tensor<2xcomplex<f32>>, tensor<4xf8E4M3FN>, tensor<4xi1>) {
  %c0 = arith.constant 0 : index
  %old = util.global.load @total : tensor<4xf32>
  %new = arith.addf %old, %x : tensor<4xf32>
  util.global.store %new, @total : tensor<4xf32>
  %kept = util.optimization_barrier %new : tensor<4xf32>
  %square = arith.mulf %kept, %kept : tensor<4xf32>
  %first = tensor.extract %kept[%c0] : tensor<4xf32>
  %small = arith.truncf %kept : tensor<4xf32> to tensor<4xf8E4M3FN>
  %less = arith.cmpf olt, %kept, %x : tensor<4xf32>
  return %square, %first, %z, %small, %less
      : tensor<4xf32>, f32, tensor<2xcomplex<f32>>, tensor<4xf8E4M3FN>, tensor<4xi1>
}
"""  # noqa: E501


def test_an_argument_that_an_asynchronous_call_changes_in_place_is_checked():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(PROGRAMS / "inplace_output_arg.mlir")
        model["main$async"](normal(4), normal(4, seed=1))
    assert extract(f"--compiler={make_wrapper('compile', 'operator:dispatch')}")["fails"]
    assert_passes()


def test_stateful_calls_and_outputs_that_stock_tools_cannot_compare_need_no_python():
    with iree_replay.Recorder("a.ireebundle") as recorder:
        model = recorder.load(AWKWARD)
        for call in range(3):
            storage = Tensor.from_bytes(np.zeros(16, np.uint8), "hal.buffer")
            out = transfer.upload(open_device("local-task"), storage)
            model.main(normal(4, seed=call), np.complex64([1j, 2]), out)
    made = extract()
    assert (made["call"], made["fails"]) == (2, False) and "bit for bit" in made["warnings"][0]
    assert_passes()
    assert_fails(make_wrapper("compile", "constant:dispatch_0"))


LIBRARY = """module @library {
  func.func @square(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = arith.mulf %x, %x : tensor<4xf32>
    return %y : tensor<4xf32>
  }
}"""
USER = """func.func private @library.square(tensor<4xf32>) -> tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @library.square(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def test_linked_modules_with_no_source_are_held_to_the_stored_expected_output(here):
    target = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=generic"]
    (here / "library.vmfb").write_bytes(Compiler().compile(LIBRARY.encode(), "a.mlir", target))
    (here / "user.mlir").write_text(USER)
    line = "library.vmfb", "user.mlir", "--input=4xf32=3", "--expected_output=4xf32=10"
    cli("record", *line, "-o", "a.ireebundle", expect=1)
    made = extract()
    assert (made["expected_from"], made["fails"]) == ("stored", True)
    assert {"program_0.vmfb", "program_1.mlir"} < set(made["files"])
    np.float32([9] * 4).tofile("repro/expected_0.bin")
    assert_passes()


def test_a_crash_fails_the_repro():
    record(SCALED, normal(5), -2.5)
    assert extract(f"--compiler={make_wrapper('compile', 'crash:dispatch')}", "--dispatch=0")[
        "fails"
    ]
    assert_passes()


def test_the_script_takes_relative_tools_and_tells_a_missing_one_from_the_fault(here):
    record(SCALED, normal(5), -2.5)
    extract()
    (here / "build").mkdir()
    (here / "build/compile").symlink_to(Compiler().path)
    (here / "build/run").symlink_to(native.tool("iree-run-module"))

    def status(run):
        tools = {"IREE_COMPILE": "build/compile", "IREE_RUN_MODULE": run}
        return subprocess.run(["repro/run.sh"], env=tools, capture_output=True).returncode

    assert (status("./build/run"), status("build/none")) == (0, 125)
    script = here / "repro/run.sh"
    script.write_text(script.read_text().replace("local-task", "abacus"))
    assert status("build/run") == 125


def test_the_repro_is_for_the_device_of_its_own_context():
    with iree_replay.capture("a.ireebundle", source=applications.COUNTER):
        for device in ("local-task", "local-sync"):
            applications.load(applications.COUNTER, device).step(applications.ONES)
    made = extract()
    assert (made["side"], made["device"], made["fails"]) == ("recorded", "local-sync", False)


def test_names_stay_text_and_stored_flags_need_consent(here):
    name = "a'; touch hacked; `touch hacked` <b>$(touch hacked)"
    flag = (
        "--iree-vulkan-target=$(touch hacked)",
        f"--dump-compilation-phases-to={here}/$(touch hacked)",
    )
    with iree_replay.Recorder("a.ireebundle") as recorder:
        program = (
            f'func.func @"{name}"(%x: tensor<2xi8>) -> tensor<2xi8> {{ return %x : tensor<2xi8> }}'
        )
        recorder.load(program, compile_flags=flag)[name](np.int8([1, 2]))
    refused = cli("extract", "a.ireebundle", "-o", "repro", expect=2)
    assert "--trust-flags" in refused.stderr and not (here / "repro").exists()
    extract("--trust-flags", "--drop-flag=dump-compilation-phases-to")  # Only from the replay.
    script = (here / "repro" / "run.sh").read_text()
    assert "dump-compilation" in script and "vulkan" not in script
    assert "<b>" not in (here / "repro" / "README.md").read_text().replace("\\<", "")
    assert subprocess.run(["sh", "repro/run.sh"], capture_output=True).returncode == 0
    assert not list(here.rglob("hacked"))


def test_a_folder_in_use_needs_force_and_loses_no_other_file(here):
    record(SCALED, normal(5), -2.5)
    (here / "repro").mkdir()
    for name in ("notes.txt", "run.sh"):
        (here / "repro" / name).write_text("mine")
    assert "--force" in cli("extract", "a.ireebundle", "-o", "repro", expect=2).stderr
    failed = cli("extract", "a.ireebundle", "-o", "repro", "--force", "--dispatch=7", expect=2)
    assert "no dispatch 7" in failed.stderr and (here / "repro" / "run.sh").read_text() == "mine"
    assert "notes.txt" in extract("--force")["warnings"][-1]
    assert (here / "repro" / "notes.txt").read_text() == "mine"
    assert_passes()
