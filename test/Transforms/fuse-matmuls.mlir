// RUN: moe-opt %s --moe-fuse | FileCheck %s
// RUN: moe-opt %s --moe-fuse --moe-fuse | FileCheck %s

!x = tensor<?x16xbf16>
!ids = tensor<?x2xi32>
!half = tensor<?x24xbf16>
!both = tensor<?x48xbf16>

// CHECK-LABEL: func @gather_moves_into_the_product(
// CHECK-SAME:    %[[X:[^:]+]]: tensor<?x16xbf16>, %{{[^:]+}}: tensor<?x2xi32>, %[[W:[^:]+]]:
// CHECK:         %[[COUNTS:[^,]+]], %{{[^,]+}}, %[[SOURCES:[^ ]+]] = moe.route
// CHECK-NEXT:    moe.matmul_stage %[[X]] {{.*}} weights(%[[W]] {{.*}} groups(%[[COUNTS]] {{.*}} gather(%[[SOURCES]] {{.*}} k 2
// CHECK-NOT:     moe.gather
func.func @gather_moves_into_the_product(%x: !x, %ids: !ids, %w: tensor<4x24x16xbf16>) -> !half {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, !ids
  %h = moe.expert_matmul %rows, %w groups %counts : !x, tensor<4x24x16xbf16>
  %y = moe.combine %h at %slots : !half, !ids
  return %y : !half
}

// No pass knows this activation: tanh(gate)² · erf(up) + |gate|.
// CHECK-LABEL: func @any_activation_joins_gate_and_up(
// CHECK-SAME:    %[[WG:[^:]+]]: tensor<4x24x16xbf16>, %[[WU:[^:]+]]: tensor<4x24x16xbf16>, %{{[^:]+}}: tensor<?x16xbf16>
// CHECK:         moe.matmul_stage {{.*}} weights(%[[WG]], %[[WU]] :
// CHECK-NEXT:    ^bb0(%[[G:.+]]: f32, %[[U:.+]]: f32):
// CHECK-DAG:       math.tanh %[[G]] : f32
// CHECK-DAG:       math.erf %[[U]] : f32
// CHECK-DAG:       math.absf %[[G]] : f32
// CHECK:           %[[SUM:.+]] = arith.addf
// CHECK-NEXT:      %[[OUT:.+]] = arith.truncf %[[SUM]]
// CHECK-NEXT:      moe.yield %[[OUT]]
// CHECK-NOT:     moe.matmul_stage
// CHECK:         moe.row_stage
// CHECK-NOT:     math.
// CHECK:         return
func.func @any_activation_joins_gate_and_up(
    %wg: tensor<4x24x16xbf16>, %wu: tensor<4x24x16xbf16>, %x: !x, %ids: !ids) -> !half {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, !ids
  %g = moe.expert_matmul %rows, %wg groups %counts : !x, tensor<4x24x16xbf16>
  %u = moe.expert_matmul %rows, %wu groups %counts : !x, tensor<4x24x16xbf16>
  %t = math.tanh %g : !half
  %square = arith.mulf %t, %t : !half
  %e = math.erf %u : !half
  %product = arith.mulf %square, %e : !half
  %size = math.absf %g : !half
  %h = arith.addf %product, %size : !half
  %y = moe.combine %h at %slots : !half, !ids
  return %y : !half
}

// CHECK-LABEL: func @interleaved_columns_become_strided_weights(
// CHECK-SAME:    %[[W:[^:]+]]: tensor<4x16x48xbf16>, %[[B:[^:]+]]: tensor<4x48xbf16>
// CHECK-DAG:     %[[WG:.+]] = tensor.extract_slice %[[W]][0, 0, 0] [4, 16, 24] [1, 1, 2]
// CHECK-DAG:     %[[WU:.+]] = tensor.extract_slice %[[W]][0, 0, 1] [4, 16, 24] [1, 1, 2]
// CHECK-DAG:     %[[BG:.+]] = tensor.extract_slice %[[B]][0, 0] [4, 24] [1, 2]
// CHECK-DAG:     %[[BU:.+]] = tensor.extract_slice %[[B]][0, 1] [4, 24] [1, 2]
// CHECK:         moe.matmul_stage {{.*}} weights(%[[WG]], %[[WU]] : {{.*}} layout in_out {{.*}} ins(%[[BG]], %[[BU]] :
// CHECK-COUNT-2:   math.tanh
// CHECK:           arith.mulf
// CHECK-NOT:     moe.matmul_stage
func.func @interleaved_columns_become_strided_weights(
    %w: tensor<4x16x48xbf16>, %b: tensor<4x48xbf16>, %x: !x, %ids: !ids) -> !half {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, !ids
  %raw = moe.expert_matmul %rows, %w groups %counts bias %b layout in_out
      : !x, tensor<4x16x48xbf16>, tensor<4x48xbf16>
  %both = math.tanh %raw : !both
  %c0 = arith.constant 0 : index
  %n = tensor.dim %both, %c0 : !both
  %g = tensor.extract_slice %both[0, 0] [%n, 24] [1, 2] : !both to !half
  %u = tensor.extract_slice %both[0, 1] [%n, 24] [1, 2] : !both to !half
  %h = arith.mulf %g, %u : !half
  %y = moe.combine %h at %slots : !half, !ids
  return %y : !half
}

// CHECK-LABEL: func @weight_on_the_input_scales_the_sum(
// CHECK-SAME:    %[[SCALE:[^:]+]]: tensor<?x2xf32>
// CHECK:         moe.matmul_stage {{.*}} gather({{.*}} ins(%[[SCALE]] :
// CHECK-NEXT:    ^bb0(%[[SUM:.+]]: f32, %[[WEIGHT:.+]]: f32):
// CHECK-NEXT:      arith.mulf %[[SUM]], %[[WEIGHT]]
func.func @weight_on_the_input_scales_the_sum(
    %scale: tensor<?x2xf32>, %x: !x, %ids: !ids, %w: tensor<4x24x16xbf16>) -> !half {
  %rows, %counts, %slots = moe.dispatch %x by %ids weights %scale experts 4
      : !x, !ids, tensor<?x2xf32>
  %h = moe.expert_matmul %rows, %w groups %counts : !x, tensor<4x24x16xbf16>
  %y = moe.combine %h at %slots : !half, !ids
  return %y : !half
}

// CHECK-LABEL: func @dense_product_reads_through_casts_and_transposes(
// CHECK-SAME:    %[[X:[^:]+]]: tensor<?x16xbf16>, %[[W:[^:]+]]: tensor<24x16xbf16>
// CHECK-NOT:     moe.row_stage
// CHECK:         moe.matmul_stage %[[X]] : tensor<?x16xbf16> weights(%[[W]] : tensor<24x16xbf16>) {
// CHECK-NOT:     moe.row_stage
// CHECK:         return
func.func @dense_product_reads_through_casts_and_transposes(
    %x: !x, %w: tensor<24x16xbf16>) -> tensor<?x24xf32> {
  %wide_x = arith.extf %x : !x to tensor<?x16xf32>
  %wide_w = arith.extf %w : tensor<24x16xbf16> to tensor<24x16xf32>
  %empty = tensor.empty() : tensor<16x24xf32>
  %turned = linalg.transpose ins(%wide_w : tensor<24x16xf32>) outs(%empty : tensor<16x24xf32>)
      permutation = [1, 0]
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : !x
  %zeros = tensor.splat %zero[%n] : tensor<?x24xf32>
  %y = linalg.matmul ins(%wide_x, %turned : tensor<?x16xf32>, tensor<16x24xf32>)
      outs(%zeros : tensor<?x24xf32>) -> tensor<?x24xf32>
  return %y : tensor<?x24xf32>
}

// The stage skips dead rows, so they are zeroed before exp can see them.
// CHECK-LABEL: func @returned_dead_rows_are_masked(
// CHECK:         moe.matmul_stage {{.*}} zero_dead_rows
// CHECK-NOT:       math.exp
// CHECK:         moe.row_stage
// CHECK:           math.exp
func.func @returned_dead_rows_are_masked(
    %rows: !x, %w: tensor<4x24x16xbf16>, %counts: tensor<4xi32>) -> !half {
  %h = moe.expert_matmul %rows, %w groups %counts : !x, tensor<4x24x16xbf16>
  %y = math.exp %h : !half
  return %y : !half
}
