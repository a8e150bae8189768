"""Logs the statistics of every dispatch of a matmul and a softmax, as they run."""

import numpy as np

import iree_replay

PROGRAM = """
func.func @main(%x: tensor<4x8xf32>, %w: tensor<8x16xf32>) -> tensor<4x16xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4x16xf32>
  %logits = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x16xf32>)
      outs(%zeros : tensor<4x16xf32>) -> tensor<4x16xf32>
  %out = tensor.empty() : tensor<4x16xf32>
  %p = linalg.softmax dimension(1) ins(%logits : tensor<4x16xf32>)
      outs(%out : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %p : tensor<4x16xf32>
}
"""


def log(dispatch):
    for result in dispatch.results:
        found = result.statistics
        print(
            f"{dispatch.id} {dispatch.name} -> {result.type}: "
            f"min {found.minimum:.4f}, max {found.maximum:.4f}, mean {found.mean:.4f}"
        )


random = np.random.default_rng(0)
with iree_replay.Recorder("statistics.ireebundle", on_dispatch=log, force=True) as recorder:
    model = recorder.load(PROGRAM)
    model.main(
        random.standard_normal((4, 8), np.float32), random.standard_normal((8, 16), np.float32)
    )
