"""An ordinary IREE application, which knows nothing of iree-replay.

iree-replay capture -o app.ireebundle -- python examples/unchanged_app.py vulkan
iree-replay run app.ireebundle --device local-task
"""

import sys

import iree.compiler
import iree.runtime
import numpy as np

# One dense layer, which also keeps the sum of all that it has given.
SOURCE = """
util.global private mutable @seen = dense<0.0> : tensor<2x4xf32>

func.func @layer(%x: tensor<2x8xf32>, %w: tensor<8x4xf32>) -> tensor<2x4xf32> {
  %zero = arith.constant dense<0.0> : tensor<2x4xf32>
  %scores = linalg.matmul ins(%x, %w : tensor<2x8xf32>, tensor<8x4xf32>)
                          outs(%zero : tensor<2x4xf32>) -> tensor<2x4xf32>
  %p = math.tanh %scores : tensor<2x4xf32>
  %old = util.global.load @seen : tensor<2x4xf32>
  %new = arith.addf %old, %p : tensor<2x4xf32>
  util.global.store %new, @seen : tensor<2x4xf32>
  return %p : tensor<2x4xf32>
}

func.func @first_total() -> f32 {
  %seen = util.global.load @seen : tensor<2x4xf32>
  %c0 = arith.constant 0 : index
  %first = tensor.extract %seen[%c0, %c0] : tensor<2x4xf32>
  return %first : f32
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
    y = model.layer(random.standard_normal((2, 8), np.float32), weights)
    print(f"batch {batch}: {y.shape}")
print(f"the first unit's total is {model.first_total():.4f}")
