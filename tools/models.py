"""Fetches real models from huggingface.co and imports them, for tests and benchmarks."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Model:
    onnx: Path
    program: Path
    weights: Path
    function: str
    inputs: tuple[Path, ...]

    @property
    def arguments(self) -> list[str]:
        """For `record` and for `iree-run-module` alike."""
        inputs = [f"--input=@{each}" for each in self.inputs]
        return [f"--function={self.function}", f"--parameters=model={self.weights}", *inputs]


def minilm(folder: Path) -> Model:
    """Xenova's ONNX export of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), 128 tokens."""
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    onnx = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return imported(onnx, folder, "torch_jit", [ids, np.ones_like(ids), np.zeros_like(ids)])


def imported(onnx: Path, folder: Path, function: str, inputs: list[np.ndarray]) -> Model:
    folder.mkdir(parents=True, exist_ok=True)
    program, weights = folder / "model.mlir", folder / "model.irpa"
    if not program.exists():
        tool = Path(sys.executable).with_name("iree-import-onnx")
        options = ["--opset-version=17", "--externalize-params", f"--save-params-to={weights}"]
        subprocess.run([tool, onnx, *options, "-o", program], check=True)
    paths = tuple(folder / f"input_{at}.npy" for at in range(len(inputs)))
    for path, array in zip(paths, inputs, strict=True):
        np.save(path, array)
    return Model(onnx, program, weights, function, paths)
