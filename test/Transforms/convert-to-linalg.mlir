// RUN: moe-opt %s --convert-moe-to-linalg -o %t.once
// RUN: mlir-opt %t.once | FileCheck %s --implicit-check-not=moe.
// RUN: moe-opt %s --convert-moe-to-linalg --convert-moe-to-linalg | FileCheck %s

// CHECK-LABEL: func @weights_are_read_in_place_one_expert_at_a_time(
// CHECK-NOT: tensor<4x7x5xf32>
// CHECK: scf.for %[[EXPERT:[^ ]+]] =
// CHECK: cf.assert %{{.+}}, "a count is negative or passes the last row"
// CHECK: %[[MATRIX:.+]] = tensor.extract_slice %arg1[%[[EXPERT]], 0, 0] [1, 7, 5]
// CHECK: linalg.contract {{.+}} ins(%[[MATRIX]], %{{.+}} : tensor<7x5xbf16>, tensor<5x?xf32>)
// CHECK-SAME: -> tensor<7x?xf32>
func.func @weights_are_read_in_place_one_expert_at_a_time(%rows: tensor<?x5xbf16>,
    %w: tensor<4x7x5xbf16>, %counts: tensor<4xi32>) -> tensor<?x7xbf16> {
  %y = moe.expert_matmul %rows, %w groups %counts : tensor<?x5xbf16>, tensor<4x7x5xbf16>
  return %y : tensor<?x7xbf16>
}

// CHECK-LABEL: func @a_callers_ids_and_sizes_are_asserted(
// CHECK: cf.assert %{{.+}}, "an expert id is outside [-1, experts)"
// CHECK: cf.assert %{{.+}}, "'x' and its routes differ in their number of tokens"
func.func @a_callers_ids_and_sizes_are_asserted(%x: tensor<?x5xf16>, %ids: tensor<?x2xi64>)
    -> tensor<?x5xf16> {
  %0:3 = moe.dispatch %x by %ids experts 4 : tensor<?x5xf16>, tensor<?x2xi64>
  return %0#0 : tensor<?x5xf16>
}

// CHECK-LABEL: func @combine_skips_empty_slots_and_rounds_once(
// CHECK: cf.assert %{{.+}}, "a slot is outside [-1, rows)"
// CHECK: %[[SUM:.+]] = scf.for {{.+}} -> (f32)
// CHECK: scf.if
// CHECK: tensor.extract %arg0
// CHECK: math.fma
// CHECK: arith.truncf %[[SUM]] : f32 to bf16
func.func @combine_skips_empty_slots_and_rounds_once(%rows: tensor<6x5xbf16>,
    %slots: tensor<3x2xi32>, %p: tensor<3x2xf16>) -> tensor<3x5xbf16> {
  %y = moe.combine %rows at %slots weights %p
      : tensor<6x5xbf16>, tensor<3x2xi32>, tensor<3x2xf16>
  return %y : tensor<3x5xbf16>
}
