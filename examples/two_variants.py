"""Runs two variants of a model on two threads, and finds the dispatch where they part.

Each variant is linked to the same driver module, and both read the same weights in memory.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import iree_replay

MODEL = """
module @model {
  util.global private @w = #stream.parameter.named<"model"::"w"> : tensor<16x16xf32>
  func.func @forward(%x: tensor<4x16xf32>) -> tensor<4x16xf32> {
    %w = util.global.load immutable @w : tensor<16x16xf32>
    %zeros = arith.constant dense<0.0> : tensor<4x16xf32>
    %h = linalg.matmul ins(%x, %w : tensor<4x16xf32>, tensor<16x16xf32>)
        outs(%zeros : tensor<4x16xf32>) -> tensor<4x16xf32>
    %g = linalg.matmul ins(%h, %w : tensor<4x16xf32>, tensor<16x16xf32>)
        outs(%zeros : tensor<4x16xf32>) -> tensor<4x16xf32>
    %scale = arith.constant dense<SCALE> : tensor<4x16xf32>
    %y = arith.mulf %g, %scale : tensor<4x16xf32>
    return %y : tensor<4x16xf32>
  }
}
"""
DRIVER = """
module @driver {
  func.func private @model.forward(tensor<4x16xf32>) -> tensor<4x16xf32>
  func.func @main(%x: tensor<4x16xf32>) -> tensor<4x16xf32> {
    %y = func.call @model.forward(%x) : (tensor<4x16xf32>) -> tensor<4x16xf32>
    %z = math.tanh %y : tensor<4x16xf32>
    return %z : tensor<4x16xf32>
  }
}
"""

random = np.random.default_rng(0)
weights = {"w": random.standard_normal((16, 16), np.float32)}
x = random.standard_normal((4, 16), np.float32)
comparison = iree_replay.LiveComparison()


def run(path, scale, on_dispatch):
    with iree_replay.Recorder(path, on_dispatch=on_dispatch, force=True) as recorder:
        modules = [MODEL.replace("SCALE", scale), DRIVER]
        recorder.load(modules, parameters={"model": weights}).main(x)


with ThreadPoolExecutor() as pool:
    paths, scales = ("a.ireebundle", "b.ireebundle"), ("0.125", "0.126")
    list(pool.map(run, paths, scales, (comparison.first, comparison.second)))

first, second = comparison.divergence
print(f"live: they diverge at dispatch {first.id}, {first.name}, at {first.location}")
print(f"afterwards: {iree_replay.diff(*paths).summary}")
