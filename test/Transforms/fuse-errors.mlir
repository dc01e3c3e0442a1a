// RUN: moe-opt %s --moe-fuse --split-input-file --verify-diagnostics

// expected-error @+1 {{only the first size may be dynamic or zero}}
func.func @dynamic_width(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  return %x : tensor<?x?xf32>
}

// -----

// expected-error @+1 {{expected a ranked, dense tensor}}
func.func @scalar_argument(%x: f32) -> f32 {
  return %x : f32
}

// -----

// expected-error @+1 {{the element type is not supported}}
func.func @fp8(%x: tensor<4xf8E4M3FN>) -> tensor<4xf8E4M3FN> {
  return %x : tensor<4xf8E4M3FN>
}

// -----

// expected-error @+1 {{it has more than 2^40 elements}}
func.func @huge(%w: tensor<65536x1048576x1048576xf32>) {
  return
}

// -----

func.func @some_of_the_tokens(%x: tensor<?x8xf32>) -> tensor<2x8xf32> {
  // expected-error @+1 {{a slice needs constant offsets and strides, and all the rows of a dynamic tensor}}
  %y = tensor.extract_slice %x[1, 0] [2, 8] [1, 1] : tensor<?x8xf32> to tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}

// -----

func.func @unknown_op(%x: tensor<4x8xf32>) -> tensor<4x16xf32> {
  // expected-error @+1 {{'tensor.concat' op cannot be compiled: no kernel is generated for it}}
  %y = tensor.concat dim(1) %x, %x : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}

// -----

func.func @convolution(%x: tensor<9xf32>, %w: tensor<3xf32>, %y: tensor<7xf32>) -> tensor<7xf32> {
  // expected-error @+1 {{which is not a projection}}
  %z = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<3xf32>) outs(%y : tensor<7xf32>)
      -> tensor<7xf32>
  return %z : tensor<7xf32>
}

// -----

func.func private @elsewhere(f32) -> f32

func.func @call_in_a_body(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.map ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) (%in: f32, %out: f32) {
    // expected-error @+1 {{'func.call' op cannot be compiled inside a kernel's body}}
    %r = func.call @elsewhere(%in) : (f32) -> f32
    linalg.yield %r : f32
  }
  return %y : tensor<4xf32>
}

// -----

func.func @sizes_that_never_agree(%a: tensor<3x8xf32>, %b: tensor<5x8xf32>) -> tensor<?x8xf32> {
  %x = tensor.cast %a : tensor<3x8xf32> to tensor<?x8xf32>
  %y = tensor.cast %b : tensor<5x8xf32> to tensor<?x8xf32>
  // expected-error @+1 {{needs two sizes to agree, but they are 3 and 5}}
  %z = arith.addf %x, %y : tensor<?x8xf32>
  return %z : tensor<?x8xf32>
}

// -----

module attributes {moe.grid = #moe.grid<expert = 3>} {
  func.func @outside_the_grid(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
    // expected-error @+1 {{spans 2 ranks, which does not divide the module's 3}}
    %sum = moe.all_reduce %x ranks 2 : tensor<?x8xf32>
    return %sum : tensor<?x8xf32>
  }
}

// -----

func.func @only_back(%rows: tensor<?x8xf32>, %counts: tensor<4xi32>) -> tensor<4xi32> {
  // expected-error @+1 {{needs a 'size', as no rows went out with its counts}}
  %home, %sizes = moe.all_to_all back %rows, %counts ranks 2 : tensor<?x8xf32>, tensor<4xi32>
  return %sizes : tensor<4xi32>
}

// -----

func.func @too_many_ranks(%rows: tensor<65536x8xf32>) -> tensor<65536x8xf32> {
  // expected-error @+1 {{spans 131072 ranks, but the limit is 65536}}
  %swapped = moe.all_to_all %rows ranks 65536 stride 2 : tensor<65536x8xf32>
  return %swapped : tensor<65536x8xf32>
}
