// RUN: moe-opt %s --moe-allow-approximations | FileCheck %s

!x = tensor<?x16xbf16>
!w = tensor<16x16xbf16>

// CHECK-LABEL: func @a_narrow_result_hides_the_error(
// CHECK:         math.exp {{.*}} fastmath<afn>
// CHECK:         arith.divf {{.*}} fastmath<afn>
func.func @a_narrow_result_hides_the_error(%x: !x, %w: !w) -> !x {
  %y = moe.matmul_stage %x : !x weights(%w : !w) {
  ^bb0(%sum: f32):
    %exp = math.exp %sum : f32
    %ratio = arith.divf %sum, %exp : f32
    %rounded = arith.truncf %ratio : f32 to bf16
    moe.yield %rounded : bf16
  } -> !x
  return %y : !x
}

// CHECK-LABEL: func @f32_results_and_selections_stay_exact(
// CHECK-NOT:     fastmath
func.func @f32_results_and_selections_stay_exact(%x: !x, %w: !w)
    -> (tensor<?x16xf32>, !x) {
  %wide = moe.matmul_stage %x : !x weights(%w : !w) {
  ^bb0(%sum: f32):
    %exp = math.exp %sum : f32
    moe.yield %exp : f32
  } -> tensor<?x16xf32>
  %keys = moe.matmul_stage %x : !x weights(%w : !w) batch_invariant {
  ^bb0(%sum: f32):
    %exp = math.exp %sum : f32
    %rounded = arith.truncf %exp : f32 to bf16
    moe.yield %rounded : bf16
  } -> !x
  return %wide, %keys : tensor<?x16xf32>, !x
}
