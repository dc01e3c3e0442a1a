// RUN: moe-opt %s --moe-record-sizes --moe-record-sizes | FileCheck %s

// Each four numbers say that times · rows(argument) is the same on both sides.
// CHECK-LABEL: func @tokens_and_routes(
// CHECK-SAME:    moe.equal_sizes = array<i64: 0, 1, 1, 1, 1, 2, 2, 1>
func.func @tokens_and_routes(%x: tensor<?x8xf32>, %ids: tensor<?x2xi32>, %more: tensor<?x8xf32>)
    -> tensor<?x8xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : tensor<?x8xf32>, tensor<?x2xi32>
  %y = arith.addf %rows, %more : tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}

// CHECK-LABEL: func @a_cast_fixes_the_size(
// CHECK-SAME:    moe.equal_sizes = array<i64: 0, 1, -1, 5>
func.func @a_cast_fixes_the_size(%x: tensor<?x8xf32>) -> tensor<5x8xf32> {
  %y = tensor.cast %x : tensor<?x8xf32> to tensor<5x8xf32>
  return %y : tensor<5x8xf32>
}
