// RUN: moe-opt %s --split-input-file --verify-diagnostics

// The generic form reaches the verifiers with what the parsers would refuse.

func.func @gate_without_top_k(%z: tensor<?x8xf32>) {
  // expected-error @below {{requires attribute 'top_k'}}
  %0:2 = "moe.gate"(%z) <{operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
      : (tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_without_segments(%z: tensor<?x8xf32>) {
  // expected-error @below {{operand count (1) does not match with the total size (0)}}
  %0:2 = "moe.gate"(%z) <{top_k = 2}>
      : (tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_without_operands() {
  // expected-error @below {{expected 1 or more operands}}
  %0:2 = "moe.gate"() <{top_k = 2}>
      : () -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_with_narrow_top_k(%z: tensor<?x8xf32>) {
  // expected-error @below {{attribute 'top_k' failed to satisfy constraint}}
  %0:2 = "moe.gate"(%z) <{top_k = 2 : i8, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
      : (tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_with_unknown_score(%z: tensor<?x8xf32>) {
  // expected-error @below {{Invalid attribute `score`}}
  %0:2 = "moe.gate"(%z) <{top_k = 2, score = 9 : i32, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
      : (tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_of_unranked_logits(%z: tensor<*xf32>) {
  // expected-error @below {{operand #0 must be 2-D tensor}}
  %0:2 = "moe.gate"(%z) <{top_k = 2, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
      : (tensor<*xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_with_no_choices(%z: tensor<?x8xf32>) {
  // expected-error @below {{expects 'top_k' from 1 to 8, but got 0}}
  // expected-error @below {{failed to infer returned types}}
  %0:2 = "moe.gate"(%z) <{top_k = 0, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
      : (tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @gate_with_wrong_results(%z: tensor<?x8xf32>) {
  // expected-error @below {{are incompatible with return type(s)}}
  // expected-error @below {{failed to infer returned types}}
  %0:2 = "moe.gate"(%z) <{top_k = 3, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
      : (tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
  return
}

// -----

func.func @dispatch_without_experts(%x: tensor<?x5xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{requires attribute 'experts'}}
  %0:3 = "moe.dispatch"(%x, %ids)
      : (tensor<?x5xf32>, tensor<?x2xi32>) -> (tensor<?x5xf32>, tensor<4xi32>, tensor<?x2xi32>)
  return
}

// -----

func.func @matmul_of_unranked_weights(%rows: tensor<?x5xf32>, %w: tensor<*xf32>, %counts: tensor<4xi32>) {
  // expected-error @below {{operand #1 must be 3-D tensor}}
  %0 = "moe.expert_matmul"(%rows, %w, %counts)
      : (tensor<?x5xf32>, tensor<*xf32>, tensor<4xi32>) -> (tensor<?x7xf32>)
  return
}

// -----

func.func @combine_without_slots(%rows: tensor<?x5xf32>) {
  // expected-error @below {{expected 2 or more operands}}
  %0 = "moe.combine"(%rows)
      : (tensor<?x5xf32>) -> (tensor<?x5xf32>)
  return
}

// -----

func.func @exchange_without_ranks(%rows: tensor<?x5xf32>, %counts: tensor<4xi32>) {
  // expected-error @below {{requires attribute 'ranks'}}
  %0:2 = "moe.all_to_all"(%rows, %counts) <{operandSegmentSizes = array<i32: 1, 1, 0>}>
      : (tensor<?x5xf32>, tensor<4xi32>) -> (tensor<?x5xf32>, tensor<4xi32>)
  return
}
