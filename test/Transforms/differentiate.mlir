// RUN: moe-opt %s --moe-differentiate | FileCheck %s --check-prefix=ALL
// RUN: moe-opt %s --moe-differentiate=wrt=x | FileCheck %s --check-prefix=FROZEN
// RUN: moe-opt %s --moe-differentiate=recompute=activation | FileCheck %s --check-prefix=ACTIVATION
// RUN: moe-opt %s --moe-differentiate --moe-recompute=policy=activation | FileCheck %s --check-prefix=ACTIVATION
// RUN: moe-opt %s --moe-differentiate --moe-recompute=policy=none | FileCheck %s --check-prefix=NONE
// RUN: moe-opt %s --moe-differentiate=recompute=none --moe-recompute | FileCheck %s --check-prefix=ALL
// RUN: moe-opt %s --moe-differentiate --moe-fuse | FileCheck %s --check-prefix=FUSED --implicit-check-not=moe.gather
// RUN: moe-opt %s --moe-differentiate="defer-weights accumulate=w_*" --moe-recompute --moe-fuse | FileCheck %s --check-prefix=DEFERRED

!x = tensor<?x16xbf16>
!h = tensor<?x40xbf16>
!up = tensor<4x40x16xbf16>
!down = tensor<4x16x40xbf16>

func.func @layer(
    %x: !x {moe.name = "x"}, %ids: tensor<?x2xi32> {moe.name = "ids"},
    %weights: tensor<?x2xf32> {moe.name = "weights"},
    %w_gate: !up {moe.name = "w_gate"}, %w_up: !up {moe.name = "w_up"},
    %w_down: !down {moe.name = "w_down"}) -> (!x {moe.name = "y"}) {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, tensor<?x2xi32>
  %gate = moe.expert_matmul %rows, %w_gate groups %counts : !x, !up
  %up = moe.expert_matmul %rows, %w_up groups %counts : !x, !up
  %active = math.tanh %gate : !h
  %hidden = arith.mulf %active, %up : !h
  %down = moe.expert_matmul %hidden, %w_down groups %counts : !h, !down
  %y = moe.combine %down at %slots weights %weights
      : !x, tensor<?x2xi32>, tensor<?x2xf32>
  return %y : !x
}

// Only the two pre-activations are saved, and no expert's output.
// ALL-NOT:   func @layer(
// ALL-LABEL: func @layer_forward(
// ALL-SAME:    -> (tensor<?x16xbf16> {moe.name = "y"}, tensor<?x40xbf16> {moe.name = "saved.0"}, tensor<?x40xbf16> {moe.name = "saved.1"})
// ALL-LABEL: func @layer_backward(
// ALL-SAME:    "saved.0"{{.*}}"saved.1"{{.*}}"grad.y"}) ->
// ALL-SAME:    "grad.x"{{.*}}"grad.weights"{{.*}}"grad.w_gate"{{.*}}"grad.w_up"{{.*}}"grad.w_down"
// ALL-SAME:    moe.follows = @layer_forward

// The product joins them, and then the activation and the checked ids too.
// ACTIVATION: func @layer_forward({{.*}}tensor<?x40xbf16> {moe.name = "saved.2"})
// NONE:       func @layer_forward({{.*}}tensor<?x40xbf16> {moe.name = "saved.4"})

// Frozen experts cost no outer product, and so need no x.
// FROZEN-LABEL: func @layer_backward(
// FROZEN-NOT:     "x"
// FROZEN-SAME:    -> (tensor<?x16xbf16> {moe.name = "grad.x"})
// FROZEN-NOT:     moe.outer_product

// FUSED-LABEL: func @layer_forward(
// FUSED:         %[[UP:.+]]:3 = moe.matmul_stage {{.*}} gather({{.*}} zero_dead_rows
// FUSED:         moe.matmul_stage %[[UP]]#2
// FUSED:         return %{{.+}}, %[[UP]]#0, %[[UP]]#1
// FUSED-LABEL: func @layer_backward(
// FUSED-SAME:    %[[X:[^:]+]]: tensor<?x16xbf16> {moe.name = "x"}
// FUSED-SAME:    %[[DY:[^: ]+]]: tensor<?x16xbf16> {moe.name = "grad.y"}
// FUSED:         %[[D:.+]]:4 = moe.matmul_stage %[[DY]] {{.*}} layout in_out {{.*}} gather(
// FUSED:           math.tanh
// FUSED:         } -> tensor<?x40xbf16>, tensor<?x40xbf16>, tensor<?x40xbf16>, tensor<?x2xf32>
// FUSED-DAG:     moe.matmul_stage %[[D]]#{{.}} {{.*}} plus(%[[D]]#
// FUSED-DAG:     moe.outer_product %[[DY]], %[[D]]#{{.*}} gather({{.*}} side lhs -> tensor<4x16x40xbf16>
// FUSED-DAG:     moe.outer_product %[[D]]#{{.}}, %[[X]] {{.*}} gather({{.*}} -> tensor<4x40x16xbf16>
// FUSED-DAG:     moe.outer_product %[[D]]#{{.}}, %[[X]] {{.*}} gather({{.*}} -> tensor<4x40x16xbf16>

// DEFERRED-LABEL: func @layer_backward(
// DEFERRED-NOT:     moe.outer_product
// DEFERRED-LABEL: func @layer_weight_gradients(
// DEFERRED-SAME:    moe.follows = @layer_backward
// DEFERRED-NOT:     moe.matmul_stage
// DEFERRED-COUNT-3: moe.outer_product {{.*}} onto(%arg{{.*}}xf32>) -> tensor<{{.*}}xf32>
// DEFERRED-NEXT:    return
