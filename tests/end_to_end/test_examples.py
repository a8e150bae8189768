import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import DEVICES, ROOT
from tools.plant_fault import make_wrapper

pytestmark = pytest.mark.usefixtures("here")


def run(name, *arguments):
    program = ["sh"] if name.endswith(".sh") else [sys.executable]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [*program, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == 0 and "nanobind" not in done.stderr, done.stderr
    return done.stdout


def test_the_demo_shows_real_drift():
    shown = run("demo.sh")
    assert "DRIFT" in shown and re.search(r"256 +409\.5 +409\.5", shown)


def test_statistics_are_logged_for_each_dispatch():
    matmul, softmax = run("dispatch_statistics.py").splitlines()
    assert "matmul" in matmul and "softmax" in softmax and "mean 0.0625" in softmax


def test_two_linked_variants_part_at_the_scaled_matmul():
    live, afterwards = run("two_variants.py").splitlines()
    assert "dispatch 1, forward_dispatch_1_matmul" in live
    assert "Dispatch 1, forward_dispatch_1_matmul" in afterwards


@pytest.mark.parametrize("device", DEVICES)
def test_a_healthy_decode_loop_matches(device):
    assert run("decode_loop.py", "--device", device).startswith("match")


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_in_a_decode_loop_is_traced_to_its_call_and_kernel(device, here):
    compiler = make_wrapper(here / "compile", "constant:elementwise")
    verdict, *culprits = run(
        "decode_loop.py", "--device", device, "--compiler", compiler
    ).splitlines()
    assert verdict.startswith("drift") and f"The recorded side ({device}) is wrong" in verdict
    assert len(culprits) == 1 and re.match(
        r"call 31: \w+elementwise\w+ at decode.mlir", culprits[0]
    )
