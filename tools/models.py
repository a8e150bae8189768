"""Fetches real models from huggingface.co and imports them, for tests and benchmarks."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Model:
    onnx: Path | None
    program: Path
    weights: Path
    function: str
    inputs: tuple[Path, ...]

    @property
    def arguments(self) -> list[str]:
        """For `record` and for `iree-run-module` alike."""
        inputs = [f"--input=@{each}" for each in self.inputs]
        return [f"--function={self.function}", f"--parameters=model={self.weights}", *inputs]


def minilm(folder: Path, tokens: int = 128) -> Model:
    """Xenova's ONNX export of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0)."""
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    onnx = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return imported(onnx, folder, "torch_jit", [ids, np.ones_like(ids), np.zeros_like(ids)])


def resnet18(folder: Path) -> Model:
    """The weights of timm/resnet18.a1_in1k (Apache-2.0), in a graph for one 224x224 image."""
    import onnx
    from huggingface_hub import hf_hub_download

    weights = _read_safetensors(Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    nodes, constants = [], {}

    def node(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x: str, name: str, norm: str, stride: int = 1) -> str:
        """With its batch normalisation folded in, as exporters do."""
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        constants[name] = kernel = weights[f"{name}.weight"] * scale.reshape(-1, 1, 1, 1)
        constants[norm] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        return node("Conv", x, name, norm, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    x = node("Relu", convolve("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{at}" for layer in range(1, 5) for at in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", 1 + halves))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = node("Relu", node("Add", x, y))
    constants |= {name: weights[name] for name in ("fc.weight", "fc.bias")}
    x = node(
        "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
    )
    ends = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("image", [1, 3, 224, 224]), (x, [1, 1000]))
    ]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "resnet", *ends, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    opset = onnx.helper.make_opsetid("", 17)
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8), folder / "model.onnx"
    )
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return imported(folder / "model.onnx", folder, "resnet", [image])


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    data = memoryview(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], "<f4").reshape(
            entry["shape"]
        )
        for name, entry in json.loads(bytes(data[8:start])).items()
        if entry.get("dtype") == "F32"
    }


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
