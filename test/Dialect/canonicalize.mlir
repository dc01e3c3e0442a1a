// RUN: moe-opt %s --canonicalize --cse | FileCheck %s

// CHECK-LABEL: func @neutral_gate_options_go(
// CHECK-NEXT: moe.gate %arg0 top_k 2 renormalize sum : tensor<?x8xf32>
func.func @neutral_gate_options_go(%z: tensor<?x8xf32>) -> tensor<?x2xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %ones = arith.constant dense<1.0> : tensor<8xbf16>
  %0:2 = moe.gate %z top_k 2 selection_bias(%zeros : tensor<8xf32>)
      groups 2 keep 2 group_score top2 renormalize sum epsilon 0.0 scale 1.0
      expert_scale(%ones : tensor<8xbf16>) : tensor<?x8xf32>
  return %0#1 : tensor<?x2xf32>
}

// CHECK-LABEL: func @other_gate_options_stay(
// CHECK: selection_bias(%{{.+}}) groups 2 keep 1 renormalize sum epsilon 5.{{.+}} scale 2.{{.+}} expert_scale(
func.func @other_gate_options_stay(%z: tensor<?x8xf32>) -> tensor<?x2xf32> {
  %twos = arith.constant dense<2.0> : tensor<8xf32>
  %0:2 = moe.gate %z top_k 2 selection_bias(%twos : tensor<8xf32>)
      groups 2 keep 1 renormalize sum epsilon 0.5 scale 2.0
      expert_scale(%twos : tensor<8xf32>) : tensor<?x8xf32>
  return %0#1 : tensor<?x2xf32>
}

// CHECK-LABEL: func @unit_weights_and_zero_bias_go(
// CHECK-NEXT: moe.dispatch %arg0 by %arg1 experts 4 :
// CHECK-NEXT: moe.expert_matmul %rows, %arg2 groups %counts :
// CHECK-NEXT: moe.combine %{{.+}} at %slots :
func.func @unit_weights_and_zero_bias_go(%x: tensor<3x5xf32>, %ids: tensor<3x2xi32>,
    %w: tensor<4x7x5xf32>) -> tensor<3x7xf32> {
  %ones = arith.constant dense<1.0> : tensor<3x2xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x7xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids weights %ones experts 4
      : tensor<3x5xf32>, tensor<3x2xi32>, tensor<3x2xf32>
  %out = moe.expert_matmul %rows, %w groups %counts bias %zeros
      : tensor<6x5xf32>, tensor<4x7x5xf32>, tensor<4x7xf32>
  %y = moe.combine %out at %slots weights %ones
      : tensor<6x7xf32>, tensor<3x2xi32>, tensor<3x2xf32>
  return %y : tensor<3x7xf32>
}

// CHECK-LABEL: func @transpose_becomes_a_layout(
// CHECK-NEXT: moe.expert_matmul %arg0, %arg1 groups %arg2 layout in_out
func.func @transpose_becomes_a_layout(%rows: tensor<?x5xf32>, %w: tensor<4x5x7xf32>,
    %counts: tensor<4xi32>) -> tensor<?x7xf32> {
  %empty = tensor.empty() : tensor<4x7x5xf32>
  %turned = linalg.transpose ins(%w : tensor<4x5x7xf32>)
      outs(%empty : tensor<4x7x5xf32>) permutation = [0, 2, 1]
  %y = moe.expert_matmul %rows, %turned groups %counts : tensor<?x5xf32>, tensor<4x7x5xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: func @transpose_of_experts_stays(
// CHECK: %[[W:.+]] = linalg.transpose
// CHECK: moe.expert_matmul %arg0, %[[W]] groups %arg2 :
func.func @transpose_of_experts_stays(%rows: tensor<?x5xf32>, %w: tensor<7x4x5xf32>,
    %counts: tensor<4xi32>) -> tensor<?x7xf32> {
  %empty = tensor.empty() : tensor<4x7x5xf32>
  %turned = linalg.transpose ins(%w : tensor<7x4x5xf32>)
      outs(%empty : tensor<4x7x5xf32>) permutation = [1, 0, 2]
  %y = moe.expert_matmul %rows, %turned groups %counts : tensor<?x5xf32>, tensor<4x7x5xf32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: func @gates_merge_and_die(
// CHECK-NEXT: moe.gate %arg0 top_k 2
// CHECK-NEXT: return %ids, %ids
func.func @gates_merge_and_die(%z: tensor<?x8xf32>) -> (tensor<?x2xi32>, tensor<?x2xi32>) {
  %first:2 = moe.gate %z top_k 2 : tensor<?x8xf32>
  %same:2 = moe.gate %z top_k 2 : tensor<?x8xf32>
  %unused:2 = moe.gate %z top_k 3 : tensor<?x8xf32>
  return %first#0, %same#0 : tensor<?x2xi32>, tensor<?x2xi32>
}
