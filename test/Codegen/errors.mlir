// RUN: moe-opt %s --moe-lower=target=cpu:avx2 --split-input-file --verify-diagnostics
// RUN: moe-opt %s --moe-lower=target=cuda --split-input-file --verify-diagnostics

func.func @no_expansion(%x: tensor<f64>) -> tensor<f64> {
  // expected-error @+1 {{cannot compile 'math.exp' on 'f64'}}
  %y = math.exp %x : tensor<f64>
  return %y : tensor<f64>
}

// -----

// expected-error @+1 {{has two results named 'y'}}
func.func @same_name(%x: tensor<4xf32>)
    -> (tensor<4xf32> {moe.name = "y"}, tensor<4xf32> {moe.name = "y"}) {
  return %x, %x : tensor<4xf32>, tensor<4xf32>
}

// -----

// expected-error @+1 {{cannot take or give 'arg0' as 'tensor<4xi1>'}}
func.func @bits(%x: tensor<4xi1>) {
  return
}

// -----

// expected-error @+1 {{there is no public function to compile}}
module {}

// -----

func.func @directed_rounding(%x: tensor<f32>) -> tensor<bf16> {
  // expected-error @+1 {{cannot compile a rounding mode other than to_nearest_even}}
  %y = arith.truncf %x upward : tensor<f32> to tensor<bf16>
  return %y : tensor<bf16>
}
