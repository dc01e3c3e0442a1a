// RUN: moe-opt %s --moe-fuse | FileCheck %s
// RUN: moe-opt %s --moe-fuse --canonicalize --moe-fuse | FileCheck %s

!x = tensor<?x16xbf16>
!ids = tensor<?x2xi32>

// CHECK-LABEL: func @a_whole_gate_is_one_stage(
// CHECK:         %[[OUT:.+]]:2 = moe.row_stage -> tensor<?x2xi32>, tensor<?x2xf32>
// CHECK-COUNT-2:   moe.top_k
// CHECK-NOT:     moe.row_stage
// CHECK:         return %[[OUT]]#0, %[[OUT]]#1
func.func @a_whole_gate_is_one_stage(%logits: tensor<?x12xf32>, %bias: tensor<12xf32>)
    -> (!ids, tensor<?x2xf32>) {
  %ids, %weights = moe.gate %logits top_k 2 score sigmoid selection_bias(%bias : tensor<12xf32>)
      groups 4 keep 2 group_score top2 renormalize sum scale 2.5 : tensor<?x12xf32>
  return %ids, %weights : !ids, tensor<?x2xf32>
}

// CHECK-LABEL: func @routing_weight_and_shared_expert_join_the_combine(
// CHECK-SAME:    %[[WEIGHTS:[^:]+]]: tensor<?x2xf32>, %[[SHARED:[^:]+]]: tensor<?x16xbf16>
// CHECK:         moe.matmul_stage
// CHECK:         moe.row_stage
// CHECK-NEXT:      linalg.generic {{.*}} ins(%[[SHARED]] :
// CHECK:             %[[ROUTED:.+]] = scf.for
// CHECK:               tensor.extract %[[WEIGHTS]]
// CHECK:               math.fma
// CHECK-NOT:         arith.truncf
// CHECK:             %[[SUM:.+]] = arith.addf %[[ROUTED]],
// CHECK-NEXT:        arith.truncf %[[SUM]]
// CHECK-NOT:       linalg.generic
// CHECK:         return
func.func @routing_weight_and_shared_expert_join_the_combine(
    %weights: tensor<?x2xf32>, %shared: !x, %x: !x, %ids: !ids, %w: tensor<4x16x16xbf16>) -> !x {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, !ids
  %h = moe.expert_matmul %rows, %w groups %counts : !x, tensor<4x16x16xbf16>
  %routed = moe.combine %h at %slots weights %weights : !x, !ids, tensor<?x2xf32>
  %y = arith.addf %routed, %shared : !x
  return %y : !x
}

// CHECK-LABEL: func @a_sum_over_tokens_runs_in_parts(
// CHECK:         moe.row_stage -> tensor<?x16xf32>
// CHECK:           math.exp
// CHECK:         %[[PARTS:.+]] = moe.row_stage -> tensor<256x16xf32>
// CHECK:           arith.addf
// CHECK:         moe.row_stage -> tensor<1x16xf32>
// CHECK:           tensor.extract %[[PARTS]]
// CHECK:           arith.addf
func.func @a_sum_over_tokens_runs_in_parts(%x: tensor<?x16xf32>)
    -> (tensor<?x16xf32>, tensor<16xf32>) {
  %e = math.exp %x : tensor<?x16xf32>
  %zeros = arith.constant dense<0.0> : tensor<16xf32>
  %sum = linalg.reduce { arith.addf } ins(%e : tensor<?x16xf32>) outs(%zeros : tensor<16xf32>)
      dimensions = [0]
  return %e, %sum : tensor<?x16xf32>, tensor<16xf32>
}

// CHECK-LABEL: func @a_selection_keeps_its_roundings(
// CHECK:         moe.matmul_stage {{.*}} batch_invariant
// CHECK:           arith.truncf {{.*}} to bf16
// CHECK:           arith.extf
// CHECK:           math.tanh
// CHECK:         moe.top_k
func.func @a_selection_keeps_its_roundings(%x: !x, %w: tensor<16x12xbf16>) -> !ids {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : bf16
  %n = tensor.dim %x, %c0 : !x
  %zeros = tensor.splat %zero[%n] : tensor<?x12xbf16>
  %raw = linalg.matmul ins(%x, %w : !x, tensor<16x12xbf16>) outs(%zeros : tensor<?x12xbf16>)
      -> tensor<?x12xbf16>
  %logits = math.tanh %raw : tensor<?x12xbf16>
  %ids, %weights = moe.gate %logits top_k 2 : tensor<?x12xbf16>
  return %ids : !ids
}

// CHECK-LABEL: func @each_result_is_written_by_a_stage(
// CHECK:         %[[COPIES:.+]]:2 = moe.row_stage
// CHECK:         return %[[COPIES]]#0, %[[COPIES]]#1
func.func @each_result_is_written_by_a_stage(%x: !x) -> (!x, !x) {
  return %x, %x : !x, !x
}

// The shared expert's output never reaches memory.
// CHECK-LABEL: func @the_combine_ends_a_shared_experts_product(
// CHECK:         %[[ROWS:.+]] = moe.matmul_stage {{.*}} groups(
// CHECK:         %[[Y:.+]] = moe.matmul_stage
// CHECK-NEXT:    ^bb0(%[[SHARED:.+]]: f32):
// CHECK:           %[[COLUMN:.+]] = moe.position 1
// CHECK:           %[[ROUTED:.+]] = scf.for
// CHECK:             tensor.extract %[[ROWS]][%{{.+}}, %[[COLUMN]]]
// CHECK:           arith.addf %[[ROUTED]], %[[SHARED]]
// CHECK:         return %[[Y]]
func.func @the_combine_ends_a_shared_experts_product(
    %x: !x, %ids: !ids, %w: tensor<4x16x16xbf16>, %dense: tensor<16x16xbf16>) -> !x {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : bf16
  %n = tensor.dim %x, %c0 : !x
  %zeros = tensor.splat %zero[%n] : !x
  %shared = linalg.matmul ins(%x, %dense : !x, tensor<16x16xbf16>) outs(%zeros : !x) -> !x
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, !ids
  %h = moe.expert_matmul %rows, %w groups %counts : !x, tensor<4x16x16xbf16>
  %routed = moe.combine %h at %slots : !x, !ids
  %y = arith.addf %routed, %shared : !x
  return %y : !x
}
