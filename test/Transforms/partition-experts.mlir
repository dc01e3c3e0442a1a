// RUN: moe-opt %s --moe-partition=expert-parallel=4 | FileCheck %s --check-prefixes=CHECK,RAGGED
// RUN: moe-opt %s --moe-partition="expert-parallel=4 fixed-tokens=7" | FileCheck %s --check-prefixes=CHECK,FIXED
// RUN: moe-opt %s --moe-partition="fixed-tokens=7 sequence-parallel" | FileCheck %s --check-prefix=ALONE

// CHECK: module attributes {moe.grid = #moe.grid<expert = 4>}
// ALONE: module attributes {moe.grid = #moe.grid<>}
// ALONE-NOT: {{moe.(all_to_all|all_reduce|fan_out|receive_bound|max_rows)}}

// CHECK-LABEL: func @tokens_visit_their_experts_and_return(
// RAGGED-SAME:   %[[X:[^:]+]]: tensor<?x16xf32> {moe.placement = #moe.placement<tokens>}
// FIXED-SAME:    %[[X:[^:]+]]: tensor<?x16xf32> {moe.max_rows = 7 : i64, moe.placement = #moe.placement<tokens>}
// CHECK-SAME:    %[[W:[^:]+]]: tensor<3x10x16xf32> {moe.placement = #moe.placement<whole, expert_axis = 0>}
// CHECK-SAME:    -> (tensor<?x10xf32> {moe.placement = #moe.placement<tokens>}, tensor<12xi32> {moe.placement = #moe.placement<local>})
// CHECK:         moe.check_index expert {{.*}} : i64
// RAGGED:        %[[COUNTS:[^,]+]], %[[SLOTS:[^,]+]], %[[SOURCES:.+]] = moe.route {{.*}} experts 12 : tensor<?x4xi32>
// RAGGED:        %[[SENT:.+]] = moe.gather %[[X]] at %[[SOURCES]] k 4
// RAGGED:        moe.all_to_all %{{.+}}, %[[COUNTS]] ranks 4 tokens choices 4 : tensor<?x5xi32>
// RAGGED:        %[[TOKENS:[^,]+]], %{{.+}} = moe.all_to_all %[[SENT]], %[[COUNTS]] ranks 4 tokens choices 4
// RAGGED:        %[[WEIGHTS:[^,]+]], %{{.+}} = moe.all_to_all {{.*}} : tensor<?x5xf32>
// FIXED:         %[[SENT:.+]] = moe.combine %[[X]] at
// FIXED:         moe.all_to_all %{{[^,]+}} ranks 4 tokens : tensor<28x5xi32>
// FIXED:         %[[TOKENS:.+]] = moe.all_to_all %[[SENT]] ranks 4 tokens : tensor<28x16xf32>
// FIXED:         %[[WEIGHTS:.+]] = moe.all_to_all {{.*}} : tensor<28x5xf32>
// CHECK:         %[[OWN:[^,]+]], %[[OWN_SLOTS:[^,]+]], %[[OWN_SOURCES:.+]] = moe.route {{.*}} experts 3 sparsity 4
// CHECK:         %[[LOAD:[^,]+]], {{.*}} = moe.route {{.*}} experts 12 : tensor<?x5xi32>
// CHECK:         %[[ROWS:.+]] = moe.gather %[[TOKENS]] at %[[OWN_SOURCES]] k 5
// CHECK:         %[[PRODUCT:.+]] = moe.expert_matmul %[[ROWS]], %[[W]] groups %[[OWN]]
// CHECK:         %[[SUMS:.+]] = moe.combine %[[PRODUCT]] at %[[OWN_SLOTS]] weights %[[WEIGHTS]]
// RAGGED:        %[[BACK:[^,]+]], %{{.+}} = moe.all_to_all back %[[SUMS]], %[[COUNTS]] size
// RAGGED:        %[[Y:.+]] = moe.combine %[[BACK]] at %[[SLOTS]] :
// FIXED:         %[[BACK:.+]] = moe.all_to_all back %[[SUMS]] ranks 4 tokens
// FIXED:         %[[Y:.+]] = moe.combine %[[BACK]] at
// CHECK:         return %[[Y]], %[[LOAD]]
func.func @tokens_visit_their_experts_and_return(
    %x: tensor<?x16xf32>, %ids: tensor<?x5xi64>, %weights: tensor<?x5xbf16>,
    %w: tensor<12x10x16xf32>) -> (tensor<?x10xf32>, tensor<12xi32>) {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 12 : tensor<?x16xf32>, tensor<?x5xi64>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x16xf32>, tensor<12x10x16xf32>
  %y = moe.combine %out at %slots weights %weights
      : tensor<?x10xf32>, tensor<?x5xi32>, tensor<?x5xbf16>
  return %y, %counts : tensor<?x10xf32>, tensor<12xi32>
}

// The gate only looks its keys up, and the experts are the second axis of their weights.
// CHECK-LABEL: func @static_tokens_are_found_by_their_use(
// CHECK-SAME:    tensor<6x16xf32> {moe.placement = #moe.placement<tokens>}
// CHECK-SAME:    tensor<6x8xf32> {moe.placement = #moe.placement<tokens>}
// CHECK-SAME:    tensor<6x8xf32> {moe.placement = #moe.placement<tokens>}
// CHECK-SAME:    tensor<2xi64> {moe.placement = #moe.placement<seed>}
// CHECK-SAME:    tensor<8xf32> {moe.placement = #moe.placement<whole>}
// CHECK-SAME:    tensor<16x2x16xf32> {moe.placement = #moe.placement<whole, expert_axis = 1>}
// CHECK-SAME:    -> (tensor<6x16xf32> {moe.placement = #moe.placement<tokens>}, tensor<f32> {moe.placement = #moe.placement<local>})
// CHECK:         moe.expert_matmul
// RAGGED:        linalg.generic {{.*}} outs(%{{.+}} : tensor<?x16xf32>)
// FIXED:         linalg.generic {{.*}} outs(%{{.+}} : tensor<28x16xf32>)
// CHECK:         moe.all_to_all back
// CHECK:         linalg.generic {{.*}} outs(%{{.+}} : tensor<6x16xf32>)
func.func @static_tokens_are_found_by_their_use(
    %x: tensor<6x16xf32>, %logits: tensor<6x8xf32>, %keys: tensor<6x8xf32>, %seed: tensor<2xi64>,
    %scales: tensor<8xf32>, %w: tensor<16x8x16xf32>) -> (tensor<6x16xf32>, tensor<f32>) {
  %ids, %weights, %loss = moe.gate %logits top_k 1 expert_scale(%scales : tensor<8xf32>)
      sample all_choices seed(%seed : tensor<2xi64>) capacity 2 drop random
      drop_keys(%keys : tensor<6x8xf32>) returns(z_loss) : tensor<6x8xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 8 : tensor<6x16xf32>, tensor<6x1xi32>
  %init = tensor.empty() : tensor<8x16x16xf32>
  %stacked = linalg.transpose ins(%w : tensor<16x8x16xf32>) outs(%init : tensor<8x16x16xf32>)
      permutation = [1, 0, 2]
  %out = moe.expert_matmul %rows, %stacked groups %counts : tensor<6x16xf32>, tensor<8x16x16xf32>
  // One tensor serves both sides of the exchange.
  %twos = arith.constant dense<2.0> : tensor<6x16xf32>
  %doubled = arith.mulf %out, %twos : tensor<6x16xf32>
  %routed = moe.combine %doubled at %slots : tensor<6x16xf32>, tensor<6x1xi32>
  %y = arith.addf %routed, %twos : tensor<6x16xf32>
  return %y, %loss : tensor<6x16xf32>, tensor<f32>
}

// CHECK-LABEL: func @a_rank_gets_no_more_routes_of_a_token_than_it_has_experts(
// RAGGED:        moe.all_to_all {{.*}} : tensor<?x2xi32>
// FIXED:         moe.all_to_all {{.*}} : tensor<28x2xi32>
// CHECK:         moe.gather {{.*}} k 2
// CHECK-NEXT:    moe.expert_matmul
func.func @a_rank_gets_no_more_routes_of_a_token_than_it_has_experts(
    %x: tensor<?x16xf32>, %logits: tensor<?x8xf32>, %w: tensor<8x10x16xf32>) -> tensor<?x10xf32> {
  %ids, %weights = moe.gate %logits top_k 5 capacity 9 : tensor<?x8xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 8 : tensor<?x16xf32>, tensor<?x5xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x16xf32>, tensor<8x10x16xf32>
  %y = moe.combine %out at %slots weights %weights
      : tensor<?x10xf32>, tensor<?x5xi32>, tensor<?x5xf32>
  return %y : tensor<?x10xf32>
}
