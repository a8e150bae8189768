// Adds x @ w to a total that an initializer starts at 9, so each call needs all before it.
util.global private @w = #stream.parameter.named<"model"::"w"> : tensor<8x8xf32>
util.global private mutable @total : tensor<4x8xf32>
util.initializer {
  %three = util.unfoldable_constant dense<3.0> : tensor<4x8xf32>
  %nine = arith.mulf %three, %three : tensor<4x8xf32>
  util.global.store %nine, @total : tensor<4x8xf32>
  util.return
}
func.func @step(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = util.global.load immutable @w : tensor<8x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x8xf32>
  %product = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x8xf32>) outs(%zeros : tensor<4x8xf32>) -> tensor<4x8xf32>
  %apart = util.optimization_barrier %product : tensor<4x8xf32>
  %old = util.global.load @total : tensor<4x8xf32>
  %new = arith.addf %old, %apart : tensor<4x8xf32>
  util.global.store %new, @total : tensor<4x8xf32>
  return %new : tensor<4x8xf32>
}
