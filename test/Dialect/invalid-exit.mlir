// RUN: split-file %s %t
// RUN: not moe-opt %t/top-k.mlir 2>%t/errors
// RUN: not moe-opt %t/as-attribute.mlir 2>>%t/errors
// RUN: FileCheck %s --input-file=%t/errors

// Result types are inferred while parsing, before anything has been verified.
// `not` fails on a signal.

//--- top-k.mlir
// CHECK: top-k.mlir:[[#]]:[[#]]: error: expects 'top_k' from 1 to 8, but got -1
func.func @negative(%z: tensor<?x8xf32>) {
  %0:2 = moe.gate %z top_k -1 : tensor<?x8xf32>
  return
}

//--- as-attribute.mlir
// CHECK: as-attribute.mlir:[[#]]:[[#]]: error: {{.*}}'layout'
func.func @layout(%rows: tensor<?x5xf32>, %w: tensor<4x7x5xf32>, %counts: tensor<4xi32>) {
  %0 = moe.expert_matmul %rows, %w groups %counts {layout = "rows"}
      : tensor<?x5xf32>, tensor<4x7x5xf32>
  return
}
