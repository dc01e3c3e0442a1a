// RUN: moe-opt %s --cse | FileCheck %s
// RUN: moe-opt %s --canonicalize | FileCheck %s
// RUN: moe-opt %s --remove-dead-values | FileCheck %s
// RUN: moe-opt %s --loop-invariant-code-motion | FileCheck %s
// RUN: moe-opt %s --control-flow-sink | FileCheck %s

// Every rank must enter every exchange, whatever becomes of the results.

// CHECK-LABEL: func @unused_and_equal_exchanges_stay_in_order(
// CHECK-NEXT: moe.all_to_all %arg0
// CHECK-NEXT: moe.all_to_all %arg1
// CHECK-NEXT: moe.all_to_all %arg0
func.func @unused_and_equal_exchanges_stay_in_order(%a: tensor<?x5xf32>,
    %b: tensor<?x5xf32>, %counts: tensor<4xi32>) -> tensor<?x5xf32> {
  %0:2 = moe.all_to_all %a, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  %1:2 = moe.all_to_all %b, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  %2:2 = moe.all_to_all %a, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  return %2#0 : tensor<?x5xf32>
}

// CHECK-LABEL: func @exchange_stays_in_its_loop(
// CHECK: scf.for
// CHECK-NEXT: moe.all_to_all
func.func @exchange_stays_in_its_loop(%a: tensor<?x5xf32>, %counts: tensor<4xi32>,
    %begin: index, %end: index, %step: index) {
  scf.for %i = %begin to %end step %step {
    %0:2 = moe.all_to_all %a, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  }
  return
}

// CHECK-LABEL: func @exchange_stays_out_of_a_branch(
// CHECK-NEXT: moe.all_to_all
func.func @exchange_stays_out_of_a_branch(%a: tensor<?x5xf32>, %counts: tensor<4xi32>,
    %wanted: i1) -> tensor<?x5xf32> {
  %0:2 = moe.all_to_all %a, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  %result = scf.if %wanted -> tensor<?x5xf32> {
    scf.yield %0#0 : tensor<?x5xf32>
  } else {
    scf.yield %a : tensor<?x5xf32>
  }
  return %result : tensor<?x5xf32>
}
