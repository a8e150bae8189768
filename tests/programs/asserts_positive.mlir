// Fails on the device, after its first dispatch, unless the first element's cube is positive.
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %square = arith.mulf %x, %x : tensor<4xf32>
  %cube = arith.mulf %square, %x : tensor<4xf32>
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %first = tensor.extract %cube[%c0] : tensor<4xf32>
  %positive = arith.cmpf ogt, %first, %zero : f32
  cf.assert %positive, "the cube is not positive"
  return %cube : tensor<4xf32>
}
