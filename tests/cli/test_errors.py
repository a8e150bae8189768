"""A mistake gets a short message that names its cause, exit code 2, and leaves no file."""

import pytest

from tests.support import LAYERS, PROGRAMS, cli, layers_line, record_layers

MATMUL = PROGRAMS / "async_coarse_fences.mlir"
INPUTS = ["--input=2x3xf32=1", "--input=3x2xf32=1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.mlir"], "cannot read the program missing.mlir"),
        ([], "no program was given"),
        ([MATMUL, INPUTS[0]], "takes 2 inputs, but got 1"),
        ([MATMUL, INPUTS[0], "--input=3x2xf16=1"], "wrong element type: it is 3x2xf16"),
        ([MATMUL, INPUTS[0], "--input=2x2xf32=1"], "wrong shape: it is 2x2xf32; give a 3x2xf32"),
        ([MATMUL, INPUTS[0], "--input=@missing.npy"], "missing.npy"),
        ([MATMUL, *INPUTS, "--function=mian"], "no function 'mian'; name one of these: main"),
        ([MATMUL, *INPUTS, "--device=tpu"], "unknown device 'tpu'"),
        ([MATMUL, *INPUTS, "--device=local-task", "--device=local-sync"], "several devices"),
        ([MATMUL, *INPUTS, "--compile-flag=--iree-no-such"], "--iree-no-such"),
        ([MATMUL, *INPUTS, "--iree-opt-level=O3"], "--compile-flag=--iree-opt-level"),
        ([MATMUL, *INPUTS, "--trace_execution=true"], "--trace_execution"),
        ([MATMUL, *INPUTS, "--task_no_such=1"], "--task_no_such"),
        ([MATMUL, *INPUTS, "--compiler=nowhere"], "cannot run the compiler nowhere"),
        ([MATMUL, *INPUTS, "--dispatches=9-3"], "ends before it starts"),
        (["broken.mlir"], "broken.mlir:1:"),
        ([LAYERS, "--input=8x64xf32=1"], "--parameters=SCOPE=FILE"),
    ],
)
def test_record_refuses(here, arguments, cause):
    (here / "broken.mlir").write_text("func.func @main( {")
    done = cli("record", *arguments, "-o", "a.ireebundle", expect=2)
    assert cause in done.stderr and len(done.stderr.splitlines()) < 14
    assert [each.name for each in here.iterdir()] == ["broken.mlir"]


def test_no_file_is_overwritten_without_force(here):
    line = ["record", *layers_line(here), "-o", "a.ireebundle"]
    for name in ("a.ireebundle", "report.json", "y.npy"):
        (here / name).write_text("precious")
        done = cli(*line, "--json=report.json", "--output=@y.npy", expect=2)
        assert name in done.stderr and "--force" in done.stderr
        assert (here / name).read_text() == "precious"
        (here / name).unlink()


def test_a_report_never_replaces_its_own_bundle(here):
    before = record_layers(here / "a.ireebundle").read_bytes()
    cli("run", "a.ireebundle", "--json", "a.ireebundle", "--force", expect=2)
    cli("run", "a.ireebundle", "-o", "a.ireebundle", "--force", expect=2)
    assert (here / "a.ireebundle").read_bytes() == before


@pytest.mark.parametrize("command", ["show", "run", "verify"])
def test_a_missing_bundle_is_named(here, command):
    assert "cannot read the bundle no.ireebundle" in cli(command, "no.ireebundle", expect=2).stderr


def test_every_command_has_an_example_in_its_help():
    from iree_replay.cli.main import COMMANDS

    for command in COMMANDS:
        assert f"  iree-replay {command}" in cli(command, "--help").stdout.partition("\n")[2]


def test_the_shell_can_complete_commands_and_options():
    import os

    asked = {"_IREE_REPLAY_COMPLETE": "bash_complete", "COMP_CWORD": "2"}
    done = cli(env=os.environ | asked | {"COMP_WORDS": "iree-replay run --dev"})
    assert done.stdout == "plain,--device\n"
