util.global private @w1 = #stream.parameter.named<"model"::"w1"> : tensor<64x32xf32>
util.global private @w2 = #stream.parameter.named<"model"::"w2"> : tensor<32x16xf32>
func.func @main(%x: tensor<8x64xf32>) -> tensor<8x16xf32> {
  %w1 = util.global.load immutable @w1 : tensor<64x32xf32>
  %w2 = util.global.load immutable @w2 : tensor<32x16xf32>
  %z1 = arith.constant dense<0.0> : tensor<8x32xf32>
  %h = linalg.matmul ins(%x, %w1 : tensor<8x64xf32>, tensor<64x32xf32>) outs(%z1 : tensor<8x32xf32>) -> tensor<8x32xf32>
  %e = tensor.empty() : tensor<8x32xf32>
  %p = linalg.softmax dimension(1) ins(%h : tensor<8x32xf32>) outs(%e : tensor<8x32xf32>) -> tensor<8x32xf32>
  %z2 = arith.constant dense<0.0> : tensor<8x16xf32>
  %y = linalg.matmul ins(%p, %w2 : tensor<8x32xf32>, tensor<32x16xf32>) outs(%z2 : tensor<8x16xf32>) -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}
