// RUN: moe-opt %s --moe-partition=tensor-parallel=2 --split-input-file --verify-diagnostics

func.func @one_product(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  // expected-error @+1 {{cannot cut the experts into slices: 'moe.gather' needs all of the hidden columns}}
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @norm_of_hidden_columns(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>,
    %down: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %up = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{cannot cut the experts into slices: 'linalg.generic' reduces across the hidden columns}}
  %shares = linalg.softmax dimension(1) ins(%up : tensor<?x4xf32>) outs(%up : tensor<?x4xf32>)
      -> tensor<?x4xf32>
  %out = moe.expert_matmul %shares, %down groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @activation_after_the_sum(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>,
    %down: tensor<6x4x4xf32>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %up = moe.expert_matmul %rows, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %out = moe.expert_matmul %up, %down groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  // expected-error @+1 {{cannot cut the experts into slices: 'linalg.generic' is not linear in the sum over the hidden columns}}
  %bounded = math.tanh %out : tensor<?x4xf32>
  %y = moe.combine %bounded at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @odd_width(
    %x: tensor<?x5xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x5x5xf32>,
    %down: tensor<6x5x5xf32>) -> tensor<?x5xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x5xf32>, tensor<?x3xi32>
  %up = moe.expert_matmul %rows, %w groups %counts : tensor<?x5xf32>, tensor<6x5x5xf32>
  // expected-error @+1 {{cannot cut a width of 5 evenly into 2 slices}}
  %out = moe.expert_matmul %up, %down groups %counts : tensor<?x5xf32>, tensor<6x5x5xf32>
  %y = moe.combine %out at %slots : tensor<?x5xf32>, tensor<?x3xi32>
  return %y : tensor<?x5xf32>
}

// -----

// expected-error @+1 {{there is no MLP to cut into 2 slices}}
module {
  func.func @no_mlp(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
    return %x : tensor<?x4xf32>
  }
}

// -----

func.func @doubles(
    %x: tensor<?x4xf32>, %ids: tensor<?x3xi32>, %w: tensor<6x4x4xf32>,
    %down: tensor<6x4x4xf32>,
    // expected-error @+1 {{slices cannot share a 'tensor<4xf64>', but only f32, bf16 and f16}}
    %gain: tensor<4xf64>) -> tensor<?x4xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : tensor<?x4xf32>, tensor<?x3xi32>
  %scaled = linalg.generic {iterator_types = ["parallel", "parallel"], indexing_maps = [
      affine_map<(r, c) -> (c)>, affine_map<(r, c) -> (r, c)>]}
      ins(%gain : tensor<4xf64>) outs(%rows : tensor<?x4xf32>) {
  ^bb0(%wide: f64, %element: f32):
    %factor = arith.truncf %wide : f64 to f32
    %product = arith.mulf %element, %factor : f32
    linalg.yield %product : f32
  } -> tensor<?x4xf32>
  %up = moe.expert_matmul %scaled, %w groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %out = moe.expert_matmul %up, %down groups %counts : tensor<?x4xf32>, tensor<6x4x4xf32>
  %y = moe.combine %out at %slots : tensor<?x4xf32>, tensor<?x3xi32>
  return %y : tensor<?x4xf32>
}
