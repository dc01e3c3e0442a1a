// RUN: moe-opt %s --moe-decompose -o %t.once
// RUN: FileCheck %s --input-file=%t.once --implicit-check-not=moe.check_index
// RUN: moe-opt %s --moe-decompose --moe-decompose | diff %t.once -

// CHECK-LABEL: func @a_gates_routes_need_no_check(
// CHECK: %[[IDS:.+]] = moe.top_k
// CHECK: %counts, %slots, %sources = moe.route %[[IDS]] experts 8 :
// CHECK: %[[ROWS:.+]] = moe.gather %arg0 at %sources weights %{{.+}} k 2
// CHECK: moe.expert_matmul %[[ROWS]], %arg2 groups %counts
// CHECK: moe.combine %{{.+}} at %slots
func.func @a_gates_routes_need_no_check(%x: tensor<?x5xf32>, %z: tensor<?x8xf32>,
    %w: tensor<8x7x5xf32>) -> tensor<?x7xf32> {
  %ids, %weights = moe.gate %z top_k 2 : tensor<?x8xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids weights %weights experts 8
      : tensor<?x5xf32>, tensor<?x2xi32>, tensor<?x2xf32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x5xf32>, tensor<8x7x5xf32>
  %tanh = math.tanh %out : tensor<?x7xf32>
  %square = linalg.square ins(%tanh : tensor<?x7xf32>) outs(%tanh : tensor<?x7xf32>)
      -> tensor<?x7xf32>
  %y = moe.combine %square at %slots : tensor<?x7xf32>, tensor<?x2xi32>
  return %y : tensor<?x7xf32>
}

// CHECK-LABEL: func @a_callers_ids_are_checked_before_narrowing(
// CHECK: %[[BOUND:.+]] = arith.constant 4 : index
// CHECK: %[[IDS:.+]] = linalg.generic {{.+}} ins(%arg1 : tensor<?x2xi64>)
// CHECK: moe.check_index expert %{{.+}} below %[[BOUND]] : i64
// CHECK: moe.route %[[IDS]] experts 4
func.func @a_callers_ids_are_checked_before_narrowing(%x: tensor<?x5xf32>,
    %ids: tensor<?x2xi64>) -> tensor<?x5xf32> {
  %0:3 = moe.dispatch %x by %ids experts 4 : tensor<?x5xf32>, tensor<?x2xi64>
  return %0#0 : tensor<?x5xf32>
}

// CHECK-LABEL: func @ids_of_a_wider_gate_are_checked(
// CHECK: moe.check_index expert
func.func @ids_of_a_wider_gate_are_checked(%z: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %ids, %weights = moe.gate %z top_k 2 : tensor<?x8xf32>
  %0:3 = moe.dispatch %z by %ids experts 7 : tensor<?x8xf32>, tensor<?x2xi32>
  return %0#0 : tensor<?x8xf32>
}

// CHECK-LABEL: func @given_ids_are_checked_once(
// CHECK: moe.check_index expert
// CHECK: moe.route %{{.+}} experts 8 by_choice
// CHECK: moe.route %{{.+}} experts 8 :
func.func @given_ids_are_checked_once(%z: tensor<3x8xf32>, %given: tensor<?x2xi32>)
    -> tensor<6x8xf32> {
  %ids, %weights = moe.gate %z top_k 2 given_ids(%given : tensor<?x2xi32>) capacity 1
      : tensor<3x8xf32>
  %0:3 = moe.dispatch %z by %ids experts 8 : tensor<3x8xf32>, tensor<3x2xi32>
  return %0#0 : tensor<6x8xf32>
}

// CHECK-LABEL: func @a_callers_slots_are_checked(
// CHECK: %[[BOUND:.+]] = tensor.dim %arg0
// CHECK: %[[SLOTS:.+]] = linalg.generic {{.+}} ins(%arg1 :
// CHECK: moe.check_index slot %{{.+}} below %[[BOUND]] : i32
// CHECK: moe.combine %arg0 at %[[SLOTS]]
func.func @a_callers_slots_are_checked(%rows: tensor<?x5xf32>, %slots: tensor<?x2xi32>)
    -> tensor<?x5xf32> {
  %y = moe.combine %rows at %slots : tensor<?x5xf32>, tensor<?x2xi32>
  return %y : tensor<?x5xf32>
}

// CHECK-LABEL: func @slots_into_unrelated_rows_are_checked(
// CHECK: moe.top_k
// CHECK: %[[BOUND:.+]] = arith.constant 3 : index
// CHECK: moe.check_index slot %{{.+}} below %[[BOUND]]
func.func @slots_into_unrelated_rows_are_checked(%z: tensor<?x8xf32>,
    %other: tensor<3x5xf32>) -> tensor<?x5xf32> {
  %ids = moe.top_k %z k 2 : tensor<?x8xf32>
  %0:3 = moe.dispatch %z by %ids experts 8 : tensor<?x8xf32>, tensor<?x2xi32>
  %y = moe.combine %other at %0#2 : tensor<3x5xf32>, tensor<?x2xi32>
  return %y : tensor<?x5xf32>
}

// CHECK-LABEL: func @primitives_are_checked_too(
// CHECK: moe.check_index expert
// CHECK: moe.route
// CHECK: moe.check_index slot
// CHECK: moe.gather
func.func @primitives_are_checked_too(%x: tensor<?x5xf32>, %ids: tensor<?x2xi32>,
    %sources: tensor<?xi32>) -> (tensor<4xi32>, tensor<?x5xf32>) {
  %0:3 = moe.route %ids experts 4 : tensor<?x2xi32>
  %rows = moe.gather %x at %sources k 2 : tensor<?x5xf32>, tensor<?xi32>
  return %0#0, %rows : tensor<4xi32>, tensor<?x5xf32>
}

// CHECK-LABEL: func @only_an_exchange_with_one_rank_goes(
// CHECK-NEXT: moe.all_to_all %arg0, %arg1 ranks 2
// CHECK-NEXT: return
func.func @only_an_exchange_with_one_rank_goes(%rows: tensor<?x5xf32>,
    %counts: tensor<4xi32>) -> tensor<?x5xf32> {
  %0:2 = moe.all_to_all %rows, %counts ranks 1 : tensor<?x5xf32>, tensor<4xi32>
  %1:2 = moe.all_to_all %0#0, %0#1 ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  return %1#0 : tensor<?x5xf32>
}
