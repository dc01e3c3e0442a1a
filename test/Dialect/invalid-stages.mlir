// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @three_products(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects one or two weights of one type}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w, %w, %w : tensor<7x5xf32>, tensor<7x5xf32>, tensor<7x5xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @groups_of_one_matrix(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>, %c: tensor<4xi32>) {
  // expected-error @below {{expects 'weights' to be a 3-D tensor}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) groups(%c : tensor<4xi32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @other_experts(%x: tensor<?x5xf32>, %w: tensor<3x7x5xf32>, %c: tensor<4xi32>) {
  // expected-error @below {{but 'weights' has 3 and 'groups' has 4}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<3x7x5xf32>) groups(%c : tensor<4xi32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @no_choices(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects 'k' from 1 to 2147483647, but got 0}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) k 0 {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @gather_alone(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>, %s: tensor<?xi32>) {
  // expected-error @below {{has 'gather' but no 'groups'}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) gather(%s : tensor<?xi32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @other_rows(%x: tensor<3x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects the same number of rows, but 'lhs' has 3 and 'result' has 4}}
  %0 = moe.matmul_stage %x : tensor<3x5xf32>
      weights(%w : tensor<7x5xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<4x7xf32>
  return
}

// -----

func.func @other_depth(%x: tensor<?x6xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{input features, but 'lhs' has 6 and 'weights' has 5}}
  %0 = moe.matmul_stage %x : tensor<?x6xf32>
      weights(%w : tensor<7x5xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @other_width(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects a result of 7 columns, twice as many, or 1 f32 row sums}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x8xf32>
  return
}

// -----

func.func @input_without_map(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects one map for each of 1 inputs, but got 0}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) ins(%w : tensor<7x5xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @map_of_other_rank(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{cannot index 'tensor<7x5xf32>' by}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) ins(%w : tensor<7x5xf32>)
      at [affine_map<(r, c, e, t, j) -> (c)>] {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @token_without_gather(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{indexes by token or choice, but has no 'gather'}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) ins(%x : tensor<?x5xf32>)
      at [affine_map<(r, c, e, t, j) -> (t, j)>] {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @narrow_sum(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects its region to take 'f32'}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) {
  ^bb0(%sum: f16):
    moe.yield %sum : f16
  } -> tensor<?x7xf32>
  return
}

// -----

func.func @yields_other_type(%x: tensor<?x5xf32>, %w: tensor<7x5xf32>) {
  // expected-error @below {{expects its region to yield 'bf16'}}
  %0 = moe.matmul_stage %x : tensor<?x5xf32>
      weights(%w : tensor<7x5xf32>) {
  ^bb0(%sum: f32):
    moe.yield %sum : f32
  } -> tensor<?x7xbf16>
  return
}

// -----

func.func @row_stage_yields_nothing() {
  // expected-error @below {{expects its region to yield 'tensor<?x2xi32>'}}
  %0 = moe.row_stage -> tensor<?x2xi32> {
    moe.yield
  }
  return
}
