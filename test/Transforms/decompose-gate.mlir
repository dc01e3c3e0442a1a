// RUN: moe-opt %s --moe-decompose | FileCheck %s --implicit-check-not=moe.gate

// The shape of the work. test/Reference/GateTest.cpp checks the numbers.

// CHECK-LABEL: func @renormalized_softmax_needs_only_the_chosen_logits(
// CHECK-NOT: math.
// CHECK: moe.top_k %{{.+}} k 2 : tensor<?x8xf32>
// CHECK-NOT: ins({{.*}}tensor<?x8x
// CHECK: return
func.func @renormalized_softmax_needs_only_the_chosen_logits(%z: tensor<?x8xbf16>)
    -> tensor<?x2xf32> {
  %ids, %weights = moe.gate %z top_k 2 renormalize sum : tensor<?x8xbf16>
  return %weights : tensor<?x2xf32>
}

// CHECK-LABEL: func @sigmoid_without_a_bias_ranks_by_logits(
// CHECK-NOT: math.
// CHECK: moe.top_k
func.func @sigmoid_without_a_bias_ranks_by_logits(%z: tensor<?x8xf32>) -> tensor<?x2xf32> {
  %ids, %weights = moe.gate %z top_k 2 score sigmoid : tensor<?x8xf32>
  return %weights : tensor<?x2xf32>
}

// CHECK-LABEL: func @groups_are_chosen_first_and_the_bias_only_ranks(
// CHECK: tensor.expand_shape {{.+}} into tensor<?x4x6xf32>
// CHECK: moe.top_k %{{.+}} k 2 : tensor<?x4xf32>
// CHECK: moe.top_k %{{.+}} k 3 : tensor<?x24xf32>
// CHECK-NOT: %arg1
// CHECK: return
func.func @groups_are_chosen_first_and_the_bias_only_ranks(%z: tensor<?x24xf32>,
    %bias: tensor<24xf32>) -> tensor<?x3xf32> {
  %ids, %weights = moe.gate %z top_k 3 score sigmoid selection_bias(%bias : tensor<24xf32>)
      groups 4 keep 2 group_score top2 : tensor<?x24xf32>
  return %weights : tensor<?x3xf32>
}

// CHECK-LABEL: func @keeping_every_group_rates_none(
// CHECK-NOT: tensor.expand_shape
// CHECK: return
func.func @keeping_every_group_rates_none(%z: tensor<5x8xf32>) -> tensor<5x2xi32> {
  %ids, %weights = moe.gate %z top_k 2 groups 1 keep 1 group_score top2 : tensor<5x8xf32>
  return %ids : tensor<5x2xi32>
}
