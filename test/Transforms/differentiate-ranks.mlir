// RUN: moe-opt %s --moe-differentiate --split-input-file | FileCheck %s

// CHECK-LABEL: func @exchange_backward(
// CHECK-SAME:    %[[COUNTS:[^:]+]]: tensor<4xi32>
// CHECK-SAME:    %[[D:[^:]+]]: tensor<?x5xf32> {moe.name = "grad.result0"
// CHECK:         %[[HOME:[^,]+]], %{{.+}} = moe.all_to_all back %[[D]], %[[COUNTS]] size
// CHECK-NEXT:    return %[[HOME]]
func.func @exchange(%rows: tensor<?x5xf32>, %counts: tensor<4xi32>) -> tensor<?x5xf32> {
  %local:2 = moe.all_to_all %rows, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  return %local#0 : tensor<?x5xf32>
}

// -----

// CHECK-LABEL: func @sliced_forward(
// CHECK-NOT:     moe.fan_out
// CHECK:         moe.all_reduce
// CHECK-LABEL: func @sliced_backward(
// CHECK-NOT:     moe.all_reduce
// CHECK:         %[[SHARE:.+]] = linalg.generic
// CHECK:         %[[WHOLE:.+]] = moe.all_reduce %[[SHARE]] ranks 3
// CHECK-NEXT:    return %[[WHOLE]]
func.func @sliced(%x: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %shared = moe.fan_out %x ranks 3 : tensor<?x5xf32>
  %term = arith.negf %shared : tensor<?x5xf32>
  %sum = moe.all_reduce %term ranks 3 : tensor<?x5xf32>
  return %sum : tensor<?x5xf32>
}

// -----

// CHECK-LABEL: func @placed_backward(
// CHECK-SAME:    {moe.name = "grad.router", moe.placement = #moe.placement<partial>}
// CHECK-SAME:    {moe.name = "grad.experts", moe.placement = #moe.placement<whole, expert_axis = 0>}
module attributes {moe.grid = #moe.grid<expert = 2>} {
  func.func @placed(%router: tensor<3x5xf32> {moe.name = "router"},
      %experts: tensor<3x5xf32> {moe.name = "experts",
                                 moe.placement = #moe.placement<whole, expert_axis = 0>})
      -> tensor<3x5xf32> {
    %product = arith.mulf %router, %experts : tensor<3x5xf32>
    return %product : tensor<3x5xf32>
  }
}
