"""The parts of `benchmark.py` that each need a process of their own. Each prints one number."""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import iree_replay
from tools.models import Model

_CALLS = 50
LOOP = """
func.func @main(%x: tensor<64xf32>, %steps: i32) -> tensor<64xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant dense<1.0> : tensor<64xf32>
  %n = arith.index_cast %steps : i32 to index
  %end = scf.for %i = %c0 to %n step %c1 iter_args(%y = %x) -> tensor<64xf32> {
    %next = arith.addf %y, %one : tensor<64xf32>
    scf.yield %next : tensor<64xf32>
  }
  return %end : tensor<64xf32>
}"""


def fresh_inputs(model: Model, seed: int) -> list[np.ndarray]:
    """The first input shuffled, so that no tensor of one call is that of another."""
    first, *rest = map(np.load, model.inputs)
    return [np.random.default_rng(seed).permutation(first.ravel()).reshape(first.shape), *rest]


def plain(
    model: Model, binary: str, sink: Callable[..., None] | None = None
) -> Callable[..., object]:
    """The model's function through `iree.runtime` alone."""
    from iree import runtime as rt

    instance, device, index = rt.VmInstance(), rt.get_device("local-task"), rt.ParameterIndex()
    index.load(str(model.weights))
    modules = [
        rt.create_hal_module(instance, device, debug_sink=sink and rt.HalModuleDebugSink(sink)),
        rt.create_io_parameters_module(instance, index.create_provider(scope="model")),
        rt.VmModule.copy_buffer(instance, Path(binary).read_bytes()),
    ]
    context = rt.VmContext(instance, modules)
    invoker = rt.FunctionInvoker(context, device, modules[-1].lookup_function(model.function))
    return lambda *inputs: (invoker(*inputs).to_host(), modules)


def untraced_once(model: Model, binary: str) -> float:
    plain(model, binary)(*fresh_inputs(model, 0))
    return 0


def untraced_call(model: Model, binary: str) -> float:
    return _sustained(model, plain(model, binary))


def recorded_call(model: Model, level: str, path: str) -> float:
    with iree_replay.Recorder(path, capture=level, force=True) as recorder:
        function = recorder.load(model.program, parameters={"model": model.weights})[model.function]
        return _sustained(model, lambda *inputs: function(*inputs).numpy())


def hand_written(model: Model, binary: str, how: str, folder: str) -> float:
    """The usual script: IREE's own tracing, a sink in Python, and NumPy's files."""
    held: dict[str, np.ndarray] = {}

    def sink(key: str, views: list) -> None:
        for view in views:
            array = view.map().asarray([view.byte_length], np.dtype("u1"))
            if how == "save":
                np.save(Path(folder, f"{len(held)}.npy"), array)
            held[str(len(held))] = None if how == "save" else array

    plain(model, binary, sink)(*map(np.load, model.inputs))
    if how != "save":
        np.savez_compressed(Path(folder, "all.npz"), **held)
    return 0


def diff_rate(model: Model, folder: str) -> float:
    paths = Path(folder, "first.ireebundle"), Path(folder, "second.ireebundle")
    # The weights are the same on both sides, and would only be skipped.
    options = {"parameter_policy": "reference", "force": True}
    for side, path in enumerate(paths):
        with iree_replay.Recorder(path, **options) as recorder:
            loaded = recorder.load(model.program, parameters={"model": model.weights})
            for call in range(10):
                loaded[model.function](*fresh_inputs(model, 100 * side + call))
    return _diff_rate(paths)


def large_diff_rate(folder: str, size: int) -> float:
    paths = Path(folder, "first.ireebundle"), Path(folder, "second.ireebundle")
    for side, path in enumerate(paths):
        with iree_replay.Recorder(path, force=True) as recorder:
            x = np.random.default_rng(side).standard_normal(size, np.float32)
            recorder.load(LOOP.replace("<64x", f"<{size}x")).main(x, 16)
    return _diff_rate(paths)


def loop(path: str, calls: int, steps: int) -> float:
    with iree_replay.Recorder(path, "local-sync", force=True) as recorder:
        model, x = recorder.load(LOOP), np.arange(64, dtype=np.float32)
        for _ in range(calls):
            x = model.main(x, steps)
    return 0


def grow(model: Model, path: str, size: float) -> float:
    with iree_replay.Recorder(path, force=True) as recorder:
        function = recorder.load(model.program, parameters={"model": model.weights})[model.function]
        for seed in range(1 << 30):
            function(*fresh_inputs(model, seed))
            if Path(path).stat().st_size >= size:
                return seed + 1
    return 0


def _diff_rate(paths: tuple[Path, Path]) -> float:
    """Bytes of the results that differ, on both sides, for each second of the diff."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        report = iree_replay.diff(*paths)
        seconds.append(time.perf_counter() - start)
    dispatches = zip(iree_replay.open_bundle(paths[0]).dispatches, report.dispatches, strict=True)
    results = [r for each, found in dispatches if found.status != "identical" for r in each.results]
    return 2 * sum(np.prod(r.shape) * r.dtype.itemsize for r in results) / sorted(seconds)[1]


def _sustained(model: Model, function: Callable[..., object]) -> float:
    inputs = [fresh_inputs(model, seed) for seed in range(_CALLS + 3)]
    for each in inputs[:3]:
        function(*each)
    start = time.perf_counter()
    for each in inputs[3:]:
        function(*each)
    return (time.perf_counter() - start) / _CALLS


if __name__ == "__main__":
    name, arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
    print(globals()[name](*arguments))
