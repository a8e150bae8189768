// Two layers, with the activations between them kept as int8.
func.func @main(%x: tensor<3x5xf32>, %w: tensor<5x5xf32>) -> tensor<3x5xf32> {
  %zeros = arith.constant dense<0.0> : tensor<3x5xf32>
  %scale = arith.constant dense<16.0> : tensor<3x5xf32>
  %hidden = linalg.matmul ins(%x, %w : tensor<3x5xf32>, tensor<5x5xf32>) outs(%zeros : tensor<3x5xf32>) -> tensor<3x5xf32>
  %apart = util.optimization_barrier %hidden : tensor<3x5xf32>
  %scaled = arith.mulf %apart, %scale : tensor<3x5xf32>
  %quantized = arith.fptosi %scaled : tensor<3x5xf32> to tensor<3x5xi8>
  %stored = util.optimization_barrier %quantized : tensor<3x5xi8>
  %restored = arith.sitofp %stored : tensor<3x5xi8> to tensor<3x5xf32>
  %y = linalg.matmul ins(%restored, %w : tensor<3x5xf32>, tensor<5x5xf32>) outs(%zeros : tensor<3x5xf32>) -> tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}
