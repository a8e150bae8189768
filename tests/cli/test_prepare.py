import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import iree_replay
from tests.support import DEVICES, LAYERS, PROGRAMS, ROOT, cli, cli_json, layers_line, statuses


def python_without(folder, *hidden):
    """An environment with this one's packages, less those whose names start so."""
    venv.create(folder)
    site = next(folder.glob("lib/*/site-packages"))
    ours = Path(pytest.__file__).parents[1]
    for package in [*ours.iterdir(), *(ours / "iree").iterdir()]:
        relative = package.relative_to(ours)
        if relative.name != "iree" and not str(relative).startswith((*hidden, "__editable__")):
            (site / relative).parent.mkdir(exist_ok=True)
            (site / relative).symlink_to(package)
    (site / "project.pth").write_text(str(ROOT / "replay"))
    return folder / "bin" / "python"


def run(python, *arguments):
    command = [python, "-m", "iree_replay", *map(os.fspath, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_prepared_bundle_is_recorded_where_there_is_no_compiler(here, device):
    python = python_without(here / "bare", "iree/compiler", "iree_base_compiler")
    program, *line = layers_line(here)
    cli("prepare", program, "--device", device, "-o", "p.ireebundle")
    refused = run(python, "record", program, *line, "-o", "a.ireebundle")
    assert refused.returncode == 2 and "iree-replay prepare" in refused.stderr
    done = run(python, "record", "p.ireebundle", *line, "-o", "a.ireebundle")
    assert done.returncode == 0, done.stderr
    report = cli_json("run", "a.ireebundle")
    assert report["recorded"]["device"] == device
    assert len(report["dispatches"]) == 3 and set(statuses(report)) <= {"identical", "close"}
    assert "give it to `iree-replay record`" in cli("run", "p.ireebundle", expect=2).stderr


def test_reading_commands_need_no_iree_at_all(here):
    python = python_without(here / "bare", "iree/", "iree_base")
    cli("record", *layers_line(here), "-o", "a.ireebundle")
    for line in (["show"], ["verify"], ["diff", "a.ireebundle"]):
        done = run(python, *line, "a.ireebundle")
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("device", "flag"), [("cuda", "--iree-cuda-target=sm_80"), ("hip", "--iree-rocm-target=gfx942")]
)
def test_instrumented_programs_compile_for_gpus(here, device, flag):
    from iree_replay.bundle.reader import BundleReader
    from iree_replay.compiler.build import Builder
    from iree_replay.compiler.tool import Compiler
    from iree_replay.options import Capture

    builder = Builder(Compiler(), device, [flag], portable=True)
    for program in sorted(PROGRAMS.glob("*.mlir")):
        if device == "cuda" and "f8" in program.name:
            continue  # NVIDIA has no FNUZ types, so this does not compile untraced either.
        module = builder.from_source(program.name, program.read_bytes(), Capture())
        assert "traced" in module.binaries, module.notes
    cli("prepare", LAYERS, "--device", device, f"--compile-flag={flag}", "-o", "p.ireebundle")
    assert BundleReader(here / "p.ireebundle").program(0).backend in ("cuda", "rocm")


def test_an_amd_chip_that_cannot_be_asked_must_be_named(here):
    bare = os.environ | {"PATH": str(Path(sys.executable).parent)}
    done = cli("prepare", LAYERS, "--device=hip", "-o", "p.ireebundle", expect=2, env=bare)
    assert "--iree-rocm-target=" in done.stderr


def test_a_prepared_bundle_loads_into_a_recorder_with_its_weights(here):
    from tests.support import normal

    cli("prepare", *layers_line(here)[:2], "--device=local-task", "-o", "p.ireebundle")
    with iree_replay.Recorder("a.ireebundle") as recorder:
        assert recorder.load("p.ireebundle").main(normal(8, 64)).shape == (8, 16)
