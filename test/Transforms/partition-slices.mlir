// RUN: moe-opt %s --moe-partition="expert-parallel=4 tensor-parallel=2" | FileCheck %s --check-prefixes=CHECK,SUMMED
// RUN: moe-opt %s --moe-partition="expert-parallel=4 tensor-parallel=2 sequence-parallel" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SEQUENCE --implicit-check-not=moe.all_reduce

!tokens = tensor<?x16xf32>

func.func private @dense(%x: !tokens, %up: tensor<16x20xf32>, %down: tensor<20x16xf32>) -> !tokens {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %count = tensor.dim %x, %c0 : !tokens
  %wide = tensor.splat %zero[%count] : tensor<?x20xf32>
  %narrow = tensor.splat %zero[%count] : !tokens
  %sums = linalg.matmul ins(%x, %up : !tokens, tensor<16x20xf32>) outs(%wide : tensor<?x20xf32>)
      -> tensor<?x20xf32>
  %hidden = math.tanh %sums : tensor<?x20xf32>
  %y = linalg.matmul ins(%hidden, %down : tensor<?x20xf32>, tensor<20x16xf32>)
      outs(%narrow : !tokens) -> !tokens
  return %y : !tokens
}

func.func private @routed(%x: !tokens, %ids: tensor<?x3xi32>, %gate_up: tensor<8x24x16xf32>,
                          %down: tensor<8x16x12xf32>, %bias: tensor<8x16xf32>) -> !tokens {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 8 : !tokens, tensor<?x3xi32>
  %both = moe.expert_matmul %rows, %gate_up groups %counts : !tokens, tensor<8x24x16xf32>
  %c0 = arith.constant 0 : index
  %routes = tensor.dim %both, %c0 : tensor<?x24xf32>
  %gate = tensor.extract_slice %both[0, 0] [%routes, 12] [1, 1] : tensor<?x24xf32> to tensor<?x12xf32>
  %up = tensor.extract_slice %both[0, 12] [%routes, 12] [1, 1] : tensor<?x24xf32> to tensor<?x12xf32>
  %hidden = arith.mulf %gate, %up : tensor<?x12xf32>
  %out = moe.expert_matmul %hidden, %down groups %counts bias %bias
      : tensor<?x12xf32>, tensor<8x16x12xf32>, tensor<8x16xf32>
  %y = moe.combine %out at %slots : !tokens, tensor<?x3xi32>
  return %y : !tokens
}

// CHECK-LABEL: func @a_dense_mlp(
// CHECK-SAME:    %[[X:[^:]+]]: tensor<?x16xf32>
// CHECK-SAME:    tensor<16x10xf32> {moe.placement = #moe.placement<whole, tensor_axis = 1>}
// CHECK-SAME:    tensor<10x16xf32> {moe.placement = #moe.placement<whole, tensor_axis = 0>}
// SUMMED:        %[[SHARED:.+]] = moe.fan_out %[[X]] ranks 2
// SUMMED:        linalg.generic {{.*}} ins(%[[SHARED]],
// SUMMED:        %[[Y:.+]] = moe.all_reduce %{{.+}} ranks 2
// SEQUENCE:      %[[SENT:.+]] = moe.gather %[[X]] at %{{.+}} k 2
// SEQUENCE:      moe.all_to_all %[[SENT]], %{{.+}} ranks 2 tokens choices 2
// SEQUENCE:      moe.expert_matmul {{.*}} tensor<1x16x10xf32>
// SEQUENCE:      moe.expert_matmul {{.*}} tensor<1x10x16xf32>
// SEQUENCE:      %[[BACK:[^,]+]], %{{.+}} = moe.all_to_all back
// SEQUENCE:      %[[Y:.+]] = moe.combine %[[BACK]]
// CHECK-NEXT:    return %[[Y]]
func.func @a_dense_mlp(%x: !tokens, %up: tensor<16x20xf32>, %down: tensor<20x16xf32>) -> !tokens {
  %y = call @dense(%x, %up, %down) : (!tokens, tensor<16x20xf32>, tensor<20x16xf32>) -> !tokens
  return %y : !tokens
}

// CHECK-LABEL: func @routed_and_shared_experts_are_summed_once(
// CHECK-SAME:    tensor<2x12x16xf32> {moe.placement = #moe.placement<whole, expert_axis = 0, tensor_axis = 1, blocks = 2>}
// CHECK-SAME:    tensor<2x16x6xf32> {moe.placement = #moe.placement<whole, expert_axis = 0, tensor_axis = 2>}
// CHECK-SAME:    %[[BIAS:[^:]+]]: tensor<2x16xf32> {moe.placement = #moe.placement<whole, expert_axis = 0>}
// CHECK:         %[[SHARED:.+]] = moe.fan_out %[[BIAS]] ranks 2
// CHECK:         %[[SHARE:.+]] = linalg.generic {{.*}} ins(%[[SHARED]] :
// CHECK:           arith.divf
// SUMMED:        moe.all_to_all {{.*}} ranks 4 stride 2 tokens choices 3
// SEQUENCE:      moe.all_to_all {{.*}} ranks 8 tokens choices 6
// CHECK:         tensor.extract_slice %{{.+}}[0, 6] [%{{.+}}, 6] [1, 1]
// CHECK:         moe.expert_matmul {{.*}} bias %[[SHARE]]
// SUMMED-NOT:    moe.all_reduce
// SUMMED:        %[[Y:.+]] = moe.all_reduce
// SUMMED-NEXT:   return %[[Y]]
func.func @routed_and_shared_experts_are_summed_once(
    %x: !tokens, %ids: tensor<?x3xi32>, %gate_up: tensor<8x24x16xf32>, %down: tensor<8x16x12xf32>,
    %bias: tensor<8x16xf32>, %shared_up: tensor<16x20xf32>, %shared_down: tensor<20x16xf32>) -> !tokens {
  %routed = call @routed(%x, %ids, %gate_up, %down, %bias)
      : (!tokens, tensor<?x3xi32>, tensor<8x24x16xf32>, tensor<8x16x12xf32>, tensor<8x16xf32>) -> !tokens
  %shared = call @dense(%x, %shared_up, %shared_down)
      : (!tokens, tensor<16x20xf32>, tensor<20x16xf32>) -> !tokens
  %y = arith.addf %routed, %shared : !tokens
  return %y : !tokens
}

// CHECK-LABEL: func @a_router_stays_whole(
// CHECK-SAME:    %[[UP:[^:]+]]: tensor<16x20xf32> {moe.placement = #moe.placement<whole>}
// SEQUENCE:      moe.fan_out %[[UP]] ranks 2
// SUMMED-NOT:    moe.fan_out
// CHECK-NOT:     moe.all_
func.func @a_router_stays_whole(%x: !tokens, %up: tensor<16x20xf32>, %down: tensor<20x16xf32>)
    -> tensor<?x3xf32> {
  %logits = call @dense(%x, %up, %down) : (!tokens, tensor<16x20xf32>, tensor<20x16xf32>) -> !tokens
  %ids, %weights = moe.gate %logits top_k 3 : !tokens
  return %weights : tensor<?x3xf32>
}
