// RUN: moe-opt %s --moe-fuse --moe-plan-memory | FileCheck %s

!x = tensor<?x16xf32>
!w = tensor<16x16xf32>

func.func private @project(%x: !x, %w: !w) -> !x {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : !x
  %zeros = tensor.splat %zero[%n] : !x
  %y = linalg.matmul ins(%x, %w : !x, !w) outs(%zeros : !x) -> !x
  return %y : !x
}

// Buffer 0 is the result. Each product's input is free after the next product.
// CHECK-LABEL: func @a_chain_takes_turns(
// CHECK:         moe.buffers = array<i64: 1>
// CHECK:         moe.buffers = array<i64: 2>
// CHECK:         moe.buffers = array<i64: 3>
// CHECK:         moe.buffers = array<i64: 1>
// CHECK:         moe.buffers = array<i64: 0>
func.func @a_chain_takes_turns(%x: !x, %w: !w) -> !x {
  %a = call @project(%x, %w) : (!x, !w) -> !x
  %b = call @project(%a, %w) : (!x, !w) -> !x
  %c = call @project(%b, %w) : (!x, !w) -> !x
  %d = call @project(%c, %w) : (!x, !w) -> !x
  %e = call @project(%d, %w) : (!x, !w) -> !x
  return %e : !x
}
