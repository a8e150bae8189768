// One step of a decoder with one attention head. It writes its key into row %position of the
// cache, in place, and rescales the cache once in 32 steps.
util.global private @w = #stream.parameter.named<"model"::"w"> : tensor<16x16xf32>

func.func @step(%cache: tensor<64x16xf32> {iree.abi.output = 0 : index}, %token: tensor<1x16xf32>, %position: i32)
    -> (tensor<64x16xf32>, tensor<1x16xf32>) {
  %w = util.global.load immutable @w : tensor<16x16xf32>
  %zeros = arith.constant dense<0.0> : tensor<1x16xf32>
  %key = linalg.matmul ins(%token, %w : tensor<1x16xf32>, tensor<16x16xf32>) outs(%zeros : tensor<1x16xf32>) -> tensor<1x16xf32>
  %row = arith.index_cast %position : i32 to index
  %written = tensor.insert_slice %key into %cache[%row, 0] [1, 16] [1, 1] : tensor<1x16xf32> into tensor<64x16xf32>

  %last = arith.constant 31 : i32
  %phase = arith.andi %position, %last : i32
  %due = arith.cmpi eq, %phase, %last : i32
  %kept = scf.if %due -> tensor<64x16xf32> {
    %decay = arith.constant dense<0.75> : tensor<64x16xf32>
    %rescaled = arith.mulf %written, %decay : tensor<64x16xf32>
    scf.yield %rescaled : tensor<64x16xf32>
  } else {
    scf.yield %written : tensor<64x16xf32>
  }

  %none = arith.constant dense<0.0> : tensor<1x64xf32>
  %scores = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%token, %kept : tensor<1x16xf32>, tensor<64x16xf32>) outs(%none : tensor<1x64xf32>) -> tensor<1x64xf32>
  %empty = tensor.empty() : tensor<1x64xf32>
  %weights = linalg.softmax dimension(1) ins(%scores : tensor<1x64xf32>) outs(%empty : tensor<1x64xf32>) -> tensor<1x64xf32>
  %mixed = linalg.matmul ins(%weights, %kept : tensor<1x64xf32>, tensor<64x16xf32>) outs(%zeros : tensor<1x16xf32>) -> tensor<1x16xf32>
  return %kept, %mixed : tensor<64x16xf32>, tensor<1x16xf32>
}
