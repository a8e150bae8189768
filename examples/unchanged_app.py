"""An ordinary IREE application, which knows nothing of iree-replay.

iree-replay capture -o app.ireebundle -- python examples/unchanged_app.py vulkan
iree-replay run app.ireebundle --device local-task
"""

import sys

import iree.compiler
import iree.runtime
import numpy as np

# One dense layer, and the sum of the squares of what it gives.
SOURCE = """
func.func @score(%x: tensor<2x8xf32>, %w: tensor<8x4xf32>) -> f32 {
  %zeros = arith.constant dense<0.0> : tensor<2x4xf32>
  %product = linalg.matmul ins(%x, %w : tensor<2x8xf32>, tensor<8x4xf32>)
                           outs(%zeros : tensor<2x4xf32>) -> tensor<2x4xf32>
  %y = math.tanh %product : tensor<2x4xf32>
  %squares = arith.mulf %y, %y : tensor<2x4xf32>
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%squares : tensor<2x4xf32>)
                                      outs(%zero : tensor<f32>) dimensions = [0, 1]
  %score = tensor.extract %sum[] : tensor<f32>
  return %score : f32
}
"""
TARGETS = {
    "local-task": [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
    ],
    "vulkan": ["--iree-hal-target-device=vulkan"],
}

driver = sys.argv[1] if len(sys.argv) > 1 else "local-task"
binary = iree.compiler.compile_str(SOURCE, extra_args=TARGETS[driver])
model = iree.runtime.load_vm_flatbuffer(binary, driver=driver)

random = np.random.default_rng(0)
weights = random.standard_normal((8, 4), np.float32)
for batch in range(3):
    score = model.score(random.standard_normal((2, 8), np.float32), weights)
    print(f"batch {batch}: {score:.4f}")
