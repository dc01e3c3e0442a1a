// RUN: moe-opt %s | moe-opt | FileCheck %s
// RUN: moe-opt %s --mlir-print-op-generic | moe-opt | FileCheck %s
// RUN: moe-opt %s --emit-bytecode | moe-opt | FileCheck %s

// Each use of a result states the type that inference must have given it.

// CHECK-LABEL: func @names(
// CHECK-SAME: {moe.name = "experts.{}.w1"}) -> (tensor<4x3x5xf16> {moe.name = "y"})
func.func @names(%w: tensor<4x3x5xf16> {moe.name = "experts.{}.w1"})
    -> (tensor<4x3x5xf16> {moe.name = "y"}) {
  return %w : tensor<4x3x5xf16>
}

// CHECK-LABEL: func @plain_gate(
// CHECK: %ids, %weights = moe.gate %arg0 top_k 2 : tensor<?x8xbf16>
func.func @plain_gate(%z: tensor<?x8xbf16>) -> (tensor<?x2xi32>, tensor<?x2xf32>) {
  %0:2 = moe.gate %z top_k 2 score softmax renormalize none : tensor<?x8xbf16>
  return %0#0, %0#1 : tensor<?x2xi32>, tensor<?x2xf32>
}

// CHECK-LABEL: func @gate_options_in_any_order(
// CHECK: moe.gate %arg0 top_k 3 score sigmoid selection_bias(%arg1 : tensor<8xf32>)
// CHECK-SAME: groups 4 keep 2 group_score top2 renormalize clamped_sum
// CHECK-SAME: epsilon 5.000000e-01 scale 2.500000e+00
// CHECK-SAME: expert_scale(%arg2 : tensor<8xbf16>) capacity 7 : tensor<5x8xf32>
func.func @gate_options_in_any_order(%z: tensor<5x8xf32>, %bias: tensor<8xf32>,
    %scale: tensor<8xbf16>) -> tensor<5x3xf32> {
  %0:2 = moe.gate %z top_k 3 capacity 7 expert_scale(%scale : tensor<8xbf16>)
      scale 2.5 epsilon 0.5 renormalize clamped_sum group_score top2 keep 2 groups 4
      selection_bias(%bias : tensor<8xf32>) score sigmoid : tensor<5x8xf32>
  return %0#1 : tensor<5x3xf32>
}

// CHECK-LABEL: func @given_ids(
// CHECK: moe.gate %arg0 top_k 2 score sqrt_softplus given_ids(%arg1 : tensor<?x2xi64>)
// CHECK-SAME: renormalize p_norm p 2.000000e+00 : tensor<?x8xf16>
func.func @given_ids(%z: tensor<?x8xf16>, %ids: tensor<?x2xi64>) -> tensor<?x2xi32> {
  %0:2 = moe.gate %z top_k 2 score sqrt_softplus given_ids(%ids : tensor<?x2xi64>)
      renormalize p_norm p 2.0 : tensor<?x8xf16>
  return %0#0 : tensor<?x2xi32>
}

// CHECK-LABEL: func @static_layer(
// CHECK: %rows, %counts, %slots = moe.dispatch %arg0 by %arg1 weights %arg2 experts 4
// CHECK-SAME: : tensor<3x5xbf16>, tensor<3x2xi64>, tensor<3x2xf32>
// CHECK: %[[UP:.+]] = moe.expert_matmul %rows, %arg3 groups %counts : tensor<6x5xbf16>, tensor<4x7x5xbf16>
// CHECK: %[[DOWN:.+]] = moe.expert_matmul %[[UP]], %arg3 groups %counts bias %arg4 layout in_out
// CHECK-SAME: : tensor<6x7xbf16>, tensor<4x7x5xbf16>, tensor<4x5xf32>
// CHECK: moe.combine %[[DOWN]] at %slots : tensor<6x5xbf16>, tensor<3x2xi32>
// CHECK: moe.combine %[[DOWN]] at %slots weights %arg2 : tensor<6x5xbf16>, tensor<3x2xi32>, tensor<3x2xf32>
func.func @static_layer(%x: tensor<3x5xbf16>, %ids: tensor<3x2xi64>, %p: tensor<3x2xf32>,
    %w: tensor<4x7x5xbf16>, %b: tensor<4x5xf32>) -> tensor<3x5xbf16> {
  %r, %c, %s = moe.dispatch %x by %ids weights %p experts 4
      : tensor<3x5xbf16>, tensor<3x2xi64>, tensor<3x2xf32>
  %up = moe.expert_matmul %r, %w groups %c : tensor<6x5xbf16>, tensor<4x7x5xbf16>
  %down = moe.expert_matmul %up, %w groups %c bias %b layout in_out
      : tensor<6x7xbf16>, tensor<4x7x5xbf16>, tensor<4x5xf32>
  %plain = moe.combine %down at %s : tensor<6x5xbf16>, tensor<3x2xi32>
  %y = moe.combine %down at %s weights %p
      : tensor<6x5xbf16>, tensor<3x2xi32>, tensor<3x2xf32>
  return %y : tensor<3x5xbf16>
}

// CHECK-LABEL: func @exchange(
// CHECK: %[[ROWS:[^,]+]], %{{.+}} = moe.all_to_all %arg0, %arg1 ranks 4 : tensor<6x5xf32>, tensor<8xi32>
// CHECK: moe.all_to_all back %[[ROWS]], %arg1 ranks 4 : tensor<?x5xf32>, tensor<8xi32>
func.func @exchange(%rows: tensor<6x5xf32>, %counts: tensor<8xi32>)
    -> (tensor<2xi32>, tensor<8xi32>) {
  %0:2 = moe.all_to_all %rows, %counts ranks 4 : tensor<6x5xf32>, tensor<8xi32>
  %1:2 = moe.all_to_all back %0#0, %counts ranks 4 : tensor<?x5xf32>, tensor<8xi32>
  return %0#1, %1#1 : tensor<2xi32>, tensor<8xi32>
}

// CHECK-LABEL: func @primitives(
// CHECK: %[[IDS:.+]] = moe.top_k %arg0 k 2 : tensor<3x8xf32>
// CHECK: %counts, %slots, %sources = moe.route %[[IDS]] experts 8 by_choice : tensor<3x2xi32>
// CHECK: moe.gather %arg0 at %sources weights %arg1 k 2 : tensor<3x8xf32>, tensor<6xi32>, tensor<3x2xf16>
// CHECK: moe.check_index slot %arg2 below %arg3 : i64
func.func @primitives(%keys: tensor<3x8xf32>, %p: tensor<3x2xf16>, %i: i64, %n: index)
    -> (tensor<6x8xf32>, i32) {
  %ids = moe.top_k %keys k 2 : tensor<3x8xf32>
  %0:3 = moe.route %ids experts 8 by_choice : tensor<3x2xi32>
  %rows = moe.gather %keys at %0#2 weights %p k 2
      : tensor<3x8xf32>, tensor<6xi32>, tensor<3x2xf16>
  %slot = moe.check_index slot %i below %n : i64
  return %rows, %slot : tensor<6x8xf32>, i32
}

// CHECK-LABEL: func @stages(
// CHECK: moe.matmul_stage %arg0 : tensor<?x5xf32> weights(%arg1 : tensor<4x5x7xf32>) layout in_out
// CHECK-SAME: groups(%arg2 : tensor<4xi32>) gather(%arg3 : tensor<?xi32>) k 2
// CHECK-SAME: ins(%arg4 : tensor<4x7xf32>) at [#{{.+}}] batch_invariant {
// CHECK: } -> tensor<?x7xf32>
// CHECK: moe.row_stage -> tensor<?x3xi32> {
func.func @stages(%x: tensor<?x5xf32>, %w: tensor<4x5x7xf32>, %counts: tensor<4xi32>,
    %sources: tensor<?xi32>, %bias: tensor<4x7xf32>) -> tensor<?x3xi32> {
  %keys = moe.matmul_stage %x : tensor<?x5xf32> weights(%w : tensor<4x5x7xf32>)
      layout in_out groups(%counts : tensor<4xi32>) gather(%sources : tensor<?xi32>) k 2
      ins(%bias : tensor<4x7xf32>) at [affine_map<(r, c, e, t, j) -> (e, c)>]
      batch_invariant {
  ^bb0(%sum: f32, %b: f32):
    %biased = arith.addf %sum, %b : f32
    moe.yield %biased : f32
  } -> tensor<?x7xf32>
  %ids = moe.row_stage -> tensor<?x3xi32> {
    %best = moe.top_k %keys k 3 : tensor<?x7xf32>
    moe.yield %best : tensor<?x3xi32>
  }
  return %ids : tensor<?x3xi32>
}

// CHECK-LABEL: func @training_gate(
// CHECK: moe.mask %arg0 by %arg1 : tensor<?x8xbf16>, tensor<?xi8>
// CHECK: moe.random %arg2 like %arg0 from 5.000000e-01 to 1.500000e+00 stream 3
// CHECK: %ids, %weights, %z_loss, %counts, %chosen_ids = moe.gate
// CHECK-SAME: mask(%arg1 : tensor<?xi8>) sinkhorn max_passes 7 sample later_choices
// CHECK-SAME: seed(%arg2 : tensor<2xi64>) renormalize sum after_drop capacity_factor 1.250000e+00
// CHECK-SAME: eval_capacity_factor 2.000000e+00 min_capacity 4 drop random drop_keys({{[^)]+}})
// CHECK-SAME: evaluation returns(z_loss, counts, chosen_ids) : tensor<?x8xbf16>
func.func @training_gate(%x: tensor<?x8xbf16>, %used: tensor<?xi8>, %seed: tensor<2xi64>)
    -> (tensor<f32>, tensor<8xi32>, tensor<?x2xi32>) {
  %z = moe.mask %x by %used : tensor<?x8xbf16>, tensor<?xi8>
  %keys = moe.random %seed like %x from 0.5 to 1.5 stream 3 : tensor<2xi64>, tensor<?x8xbf16>
  %0:5 = moe.gate %z top_k 2 returns(z_loss, counts, chosen_ids) evaluation
      drop random drop_keys(%keys : tensor<?x8xf32>) min_capacity 4 eval_capacity_factor 2.0
      capacity_factor 1.25 after_drop renormalize sum seed(%seed : tensor<2xi64>)
      sample later_choices max_passes 7 sinkhorn mask(%used : tensor<?xi8>) : tensor<?x8xbf16>
  return %0#2, %0#3, %0#4 : tensor<f32>, tensor<8xi32>, tensor<?x2xi32>
}
