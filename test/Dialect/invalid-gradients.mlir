// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @outer_sizes(%a: tensor<?x3xf32>, %b: tensor<?x5xf32>, %counts: tensor<2xi32>) {
  // expected-error @+1 {{expects 'result' to have the sizes [2, 3, 5], but got 'tensor<2x5x3xf32>'}}
  %0 = moe.outer_product %a, %b : tensor<?x3xf32>, tensor<?x5xf32>
      groups(%counts : tensor<2xi32>) -> tensor<2x5x3xf32>
  return
}

// -----

func.func @outer_onto(%a: tensor<?x3xf32>, %b: tensor<?x5xf32>, %onto: tensor<3x4xf32>) {
  // expected-error @+1 {{expects 'onto' to have the sizes [3, 5], but got 'tensor<3x4xf32>'}}
  %0 = moe.outer_product %a, %b : tensor<?x3xf32>, tensor<?x5xf32>
      onto(%onto : tensor<3x4xf32>) -> tensor<3x5xf32>
  return
}

// -----

func.func @outer_rows(%a: tensor<7x3xf32>, %b: tensor<9x5xf32>) {
  // expected-error @+1 {{rows, but 'lhs' has 7 and 'rhs' has 9}}
  %0 = moe.outer_product %a, %b : tensor<7x3xf32>, tensor<9x5xf32> -> tensor<3x5xf32>
  return
}

// -----

func.func @outer_gather(%a: tensor<?x3xf32>, %sources: tensor<?xi32>) {
  // expected-error @+1 {{has 'gather' but no 'groups'}}
  %0 = moe.outer_product %a, %a : tensor<?x3xf32>, tensor<?x3xf32>
      gather(%sources : tensor<?xi32>) -> tensor<3x3xf32>
  return
}

// -----

func.func @outer_experts(%a: tensor<?x1xf32>, %counts: tensor<70000xi32>) {
  // expected-error @+1 {{expects at most 65536 experts, but 'groups' has 70000}}
  %0 = moe.outer_product %a, %a : tensor<?x1xf32>, tensor<?x1xf32>
      groups(%counts : tensor<70000xi32>) -> tensor<70000x1x1xf32>
  return
}

// -----

func.func @dot_columns(%x: tensor<?x3xf32>, %rows: tensor<?x5xf32>, %slots: tensor<?x2xi32>) {
  // expected-error @+1 {{columns, but 'x' has 3 and 'rows' has 5}}
  %0 = moe.route_dot %x, %rows at %slots : tensor<?x3xf32>, tensor<?x5xf32>, tensor<?x2xi32>
  return
}

// -----

func.func @dot_tokens(%x: tensor<4x3xf32>, %rows: tensor<?x3xf32>, %slots: tensor<6x2xi32>) {
  // expected-error @+1 {{tokens, but 'x' has 4 and 'slots' has 6}}
  %0 = moe.route_dot %x, %rows at %slots : tensor<4x3xf32>, tensor<?x3xf32>, tensor<6x2xi32>
  return
}

// -----

func.func @join_width(%a: tensor<2x?xf32>) {
  // expected-error @+1 {{expects a static width below 2^31, but 'first' is 'tensor<2x?xf32>'}}
  %0 = moe.join %a, %a : tensor<2x?xf32>
  return
}

// -----

func.func @plus_needs_two_weights(%a: tensor<?x3xf32>, %w: tensor<5x3xf32>) {
  // expected-error @+1 {{expects 'plus' to come with two weights, no 'gather' and the type 'tensor<?x3xf32>'}}
  %0 = moe.matmul_stage %a : tensor<?x3xf32> plus(%a : tensor<?x3xf32>) weights(%w : tensor<5x3xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x5xf32>
  return
}

// -----

func.func @dense_rows_are_never_dead(%a: tensor<?x3xf32>, %w: tensor<5x3xf32>) {
  // expected-error @+1 {{has 'zero_dead_rows' but no 'groups'}}
  %0 = moe.matmul_stage %a : tensor<?x3xf32> weights(%w : tensor<5x3xf32>) zero_dead_rows {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x5xf32>
  return
}

// -----

func.func @router_with_row_sums(%a: tensor<?x3xf32>, %w: tensor<5x3xf32>) {
  // expected-error @+1 {{cannot sum rows and be 'batch_invariant'}}
  %0 = moe.matmul_stage %a : tensor<?x3xf32> weights(%w : tensor<5x3xf32>) batch_invariant {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x1xf32>
  return
}

// -----

func.func @pair_takes_two_values(%a: tensor<?x3xf32>, %w: tensor<5x3xf32>) {
  // expected-error @+1 {{expects its region to yield 'f32', 'f32'}}
  %0 = moe.matmul_stage %a : tensor<?x3xf32> weights(%w : tensor<5x3xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x10xf32>
  return
}
