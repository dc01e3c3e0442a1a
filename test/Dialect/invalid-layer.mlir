// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @dispatch_to_nobody(%x: tensor<?x5xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{expects 'experts' from 1 to 65536, but got 0}}
  %0:3 = moe.dispatch %x by %ids experts 0
      : tensor<?x5xf32>, tensor<?x2xi32>
  return
}

// -----

func.func @dispatch_by_floats(%x: tensor<?x5xf32>, %ids: tensor<?x2xf32>) {
  // expected-error @below {{must be 2-D tensor of i32 or i64}}
  %0:3 = moe.dispatch %x by %ids experts 4
      : tensor<?x5xf32>, tensor<?x2xf32>
  return
}

// -----

func.func @dispatch_by_a_vector(%x: tensor<?x5xf32>, %ids: tensor<?xi32>) {
  // expected-error @below {{expects 'ids' to be a 2-D tensor, but got 'tensor<?xi32>'}}
  %0:3 = moe.dispatch %x by %ids experts 4
      : tensor<?x5xf32>, tensor<?xi32>
  return
}

// -----

func.func @dispatch_dynamic_width(%x: tensor<?x?xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{with a static, positive width}}
  %0:3 = moe.dispatch %x by %ids experts 4
      : tensor<?x?xf32>, tensor<?x2xi32>
  return
}

// -----

func.func @dispatch_other_tokens(%x: tensor<3x5xf32>, %ids: tensor<6x2xi32>) {
  // expected-error @below {{expects the same number of tokens, but 'x' has 3 and 'ids' has 6}}
  %0:3 = moe.dispatch %x by %ids experts 4
      : tensor<3x5xf32>, tensor<6x2xi32>
  return
}

// -----

func.func @dispatch_other_choices(%x: tensor<?x5xf32>, %ids: tensor<?x2xi32>, %p: tensor<?x3xf32>) {
  // expected-error @below {{expects the same number of choices, but 'ids' has 2 and 'weights' has 3}}
  %0:3 = moe.dispatch %x by %ids weights %p experts 4
      : tensor<?x5xf32>, tensor<?x2xi32>, tensor<?x3xf32>
  return
}

// -----

func.func @dispatch_overflowing_routes(%x: tensor<?x5xf32>, %ids: tensor<4611686018427387904x4xi32>) {
  // expected-error @below {{expects fewer than 2^31 routes}}
  %0:3 = moe.dispatch %x by %ids experts 4
      : tensor<?x5xf32>, tensor<4611686018427387904x4xi32>
  return
}

// -----

func.func @matmul_other_depth(%rows: tensor<?x5xf32>, %w: tensor<4x7x5xf32>, %counts: tensor<4xi32>) {
  // expected-error @below {{expects the same number of input features, but 'rows' has 5 and 'weights' has 7}}
  %0 = moe.expert_matmul %rows, %w groups %counts layout in_out
      : tensor<?x5xf32>, tensor<4x7x5xf32>
  return
}

// -----

func.func @matmul_by_one_matrix(%rows: tensor<?x5xf32>, %w: tensor<7x5xf32>, %counts: tensor<4xi32>) {
  // expected-error @below {{expects 3-D weights with static sizes, but got 'tensor<7x5xf32>'}}
  %0 = moe.expert_matmul %rows, %w groups %counts
      : tensor<?x5xf32>, tensor<7x5xf32>
  return
}

// -----

func.func @matmul_with_no_experts(%rows: tensor<?x5xf32>, %w: tensor<0x7x5xf32>, %counts: tensor<0xi32>) {
  // expected-error @below {{with static, positive sizes}}
  %0 = moe.expert_matmul %rows, %w groups %counts
      : tensor<?x5xf32>, tensor<0x7x5xf32>
  return
}

// -----

func.func @matmul_too_many_experts(%rows: tensor<?x5xf32>, %w: tensor<65537x7x5xf32>, %counts: tensor<65537xi32>) {
  // expected-error @below {{expects at most 65536 experts, but 'weights' has 65537}}
  %0 = moe.expert_matmul %rows, %w groups %counts
      : tensor<?x5xf32>, tensor<65537x7x5xf32>
  return
}

// -----

func.func @bias_for_other_experts(%rows: tensor<?x5xf32>, %w: tensor<4x7x5xf32>, %counts: tensor<4xi32>, %b: tensor<3x7xf32>) {
  // expected-error @below {{expects the same number of experts, but 'weights' has 4 and 'bias' has 3}}
  %0 = moe.expert_matmul %rows, %w groups %counts bias %b
      : tensor<?x5xf32>, tensor<4x7x5xf32>, tensor<3x7xf32>
  return
}

// -----

func.func @bias_of_other_width(%rows: tensor<?x5xf32>, %w: tensor<4x7x5xf32>, %counts: tensor<4xi32>, %b: tensor<4x5xf32>) {
  // expected-error @below {{expects the same number of output features, but 'weights' has 7 and 'bias' has 5}}
  %0 = moe.expert_matmul %rows, %w groups %counts bias %b
      : tensor<?x5xf32>, tensor<4x7x5xf32>, tensor<4x5xf32>
  return
}

// -----

func.func @matmul_other_counts(%rows: tensor<?x5xf32>, %w: tensor<4x7x5xf32>, %counts: tensor<3xi32>) {
  // expected-error @below {{expects the same number of experts, but 'weights' has 4 and 'counts' has 3}}
  %0 = "moe.expert_matmul"(%rows, %w, %counts)
      : (tensor<?x5xf32>, tensor<4x7x5xf32>, tensor<3xi32>) -> (tensor<?x7xf32>)
  return
}

// -----

func.func @combine_other_tokens(%rows: tensor<?x5xf32>, %slots: tensor<3x2xi32>, %p: tensor<4x2xf32>) {
  // expected-error @below {{expects the same number of tokens, but 'slots' has 3 and 'weights' has 4}}
  %0 = moe.combine %rows at %slots weights %p
      : tensor<?x5xf32>, tensor<3x2xi32>, tensor<4x2xf32>
  return
}

// -----

func.func @combine_wide_slots(%rows: tensor<?x5xf32>, %slots: tensor<?x2xi64>) {
  // expected-error @below {{must be 2-D tensor of 32-bit signless integer}}
  %0 = moe.combine %rows at %slots
      : tensor<?x5xf32>, tensor<?x2xi64>
  return
}

// -----

func.func @exchange_with_nobody(%rows: tensor<?x5xf32>, %counts: tensor<6xi32>) {
  // expected-error @below {{expects 'ranks' from 1 to 65536, but got 0}}
  %0:2 = moe.all_to_all %rows, %counts ranks 0
      : tensor<?x5xf32>, tensor<6xi32>
  return
}

// -----

func.func @exchange_unevenly(%rows: tensor<?x5xf32>, %counts: tensor<6xi32>) {
  // expected-error @below {{cannot spread 6 experts evenly over 4 ranks}}
  %0:2 = moe.all_to_all %rows, %counts ranks 4
      : tensor<?x5xf32>, tensor<6xi32>
  return
}

// -----

func.func @exchange_dynamic_experts(%rows: tensor<?x5xf32>, %counts: tensor<?xi32>) {
  // expected-error @below {{expects a static number of experts, but 'counts' is 'tensor<?xi32>'}}
  %0:2 = moe.all_to_all %rows, %counts ranks 2
      : tensor<?x5xf32>, tensor<?xi32>
  return
}

// -----

func.func @top_k_of_too_few(%keys: tensor<?x8xf32>) {
  // expected-error @below {{expects 'k' from 1 to 8, but got 9}}
  %0 = moe.top_k %keys k 9
      : tensor<?x8xf32>
  return
}

// -----

func.func @top_k_of_dynamic_width(%keys: tensor<?x?xf32>) {
  // expected-error @below {{expects a static width, but 'keys' is 'tensor<?x?xf32>'}}
  %0 = moe.top_k %keys k 1
      : tensor<?x?xf32>
  return
}

// -----

func.func @route_to_nobody(%ids: tensor<?x2xi32>) {
  // expected-error @below {{expects 'experts' from 1 to 65536, but got -1}}
  %0:3 = moe.route %ids experts -1
      : tensor<?x2xi32>
  return
}

// -----

func.func @gather_no_choices(%x: tensor<?x5xf32>, %sources: tensor<?xi32>) {
  // expected-error @below {{expects 'k' from 1 to 2147483647, but got 0}}
  %0 = moe.gather %x at %sources k 0
      : tensor<?x5xf32>, tensor<?xi32>
  return
}

// -----

func.func @gather_other_choices(%x: tensor<?x5xf32>, %sources: tensor<?xi32>, %p: tensor<?x3xf32>) {
  // expected-error @below {{expects one weight for each of 2 choices, but 'weights' has 3}}
  %0 = moe.gather %x at %sources weights %p k 2
      : tensor<?x5xf32>, tensor<?xi32>, tensor<?x3xf32>
  return
}

// -----

func.func @gather_other_tokens(%x: tensor<3x5xf32>, %sources: tensor<?xi32>, %p: tensor<4x2xf32>) {
  // expected-error @below {{expects the same number of tokens, but 'x' has 3 and 'weights' has 4}}
  %0 = moe.gather %x at %sources weights %p k 2
      : tensor<3x5xf32>, tensor<?xi32>, tensor<4x2xf32>
  return
}

// -----

// expected-error @below {{has the unknown attribute "moe.nmae"}}
func.func private @unknown_attribute(tensor<4xf32> {moe.nmae = "x"})

// -----

// expected-error @below {{expects 'moe.name' to be UTF-8 text, but got 1}}
func.func private @name_is_a_number() -> (tensor<4xf32> {moe.name = 1})

// -----

// expected-error @below {{expects 'moe.name' to be UTF-8 text}}
func.func private @name_is_empty(tensor<4xf32> {moe.name = ""})

// -----

// expected-error @below {{expects 'moe.name' to be UTF-8 text}}
func.func private @name_is_not_text(tensor<4xf32> {moe.name = "\FF"})

// -----

// expected-error @below {{expects 'moe.name' to be UTF-8 text}}
func.func private @name_holds_a_zero(tensor<4xf32> {moe.name = "a\00b"})
