"""Running the command as a user does, and the programs that tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import iree_replay

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"
GOLDEN = ROOT / "formats" / "golden"
COMMAND = [sys.executable, "-m", "iree_replay"]


def cli(*arguments, expect=0, **options):
    """Fails the test unless the command exits as expected, with no traceback and no leak."""
    options.setdefault("text", True)
    done = subprocess.run([*COMMAND, *map(os.fspath, arguments)], capture_output=True, **options)
    output = f"{done.stdout}\n{done.stderr}"
    assert expect is None or done.returncode == expect, output
    assert "Traceback" not in output and "nanobind" not in output, output
    return done


def cli_json(*arguments, expect=0, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    done = cli(*arguments, "--json", "-", expect=expect, **options)
    return json.loads(done.stdout, parse_constant=refuse)


def statuses(report):
    return [entry["status"] for entry in report["dispatches"]]


# Three dispatches: a matmul, a softmax and a matmul.
LAYERS = PROGRAMS / "layers.mlir"
DEVICES = ["local-task", pytest.param("vulkan", marks=pytest.mark.vulkan)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layer_weights(seed=0):
    return {"w1": normal(64, 32, seed=seed) / 4, "w2": normal(32, 16, seed=seed)}


def save_safetensors(path, arrays):
    header, offset = {}, 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(array.tobytes() for array in arrays.values())
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def record_layers(path, device="local-task", *, calls=1, flags=(), **options):
    with iree_replay.Recorder(path, device, **options) as recorder:
        model = recorder.load(LAYERS, parameters={"model": layer_weights()}, compile_flags=flags)
        for call in range(calls):
            model.main(normal(8, 64, seed=call))
    return path


def layers_line(folder):
    """The arguments of `record` for the layers, with their files written into a folder."""
    np.save(folder / "x.npy", normal(8, 64))
    weights = save_safetensors(folder / "weights.safetensors", layer_weights())
    return [LAYERS, f"--parameters=model={weights}", f"--input=@{folder / 'x.npy'}"]
