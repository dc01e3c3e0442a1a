// SwiGLU as a front end that keeps each elementwise op apart would write it.

!x = tensor<?x64xbf16>
!h = tensor<?x32xbf16>

func.func @layer(
    %x: !x {moe.name = "x"}, %logits: tensor<?x4xf32> {moe.name = "logits"},
    %w_gate: tensor<4x32x64xbf16> {moe.name = "w_gate"},
    %w_up: tensor<4x32x64xbf16> {moe.name = "w_up"},
    %w_down: tensor<4x64x32xbf16> {moe.name = "w_down"}) -> (!x {moe.name = "y"}) {
  %ids, %weights = moe.gate %logits top_k 2 : tensor<?x4xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, tensor<?x2xi32>
  %gate = moe.expert_matmul %rows, %w_gate groups %counts : !x, tensor<4x32x64xbf16>
  %c0 = arith.constant 0 : index
  %one = arith.constant 1.0 : bf16
  %height = tensor.dim %gate, %c0 : !h
  %ones = tensor.splat %one[%height] : !h
  %minus = arith.negf %gate : !h
  %exp = math.exp %minus : !h
  %divisor = arith.addf %exp, %ones : !h
  %silu = arith.divf %gate, %divisor : !h
  %up = moe.expert_matmul %rows, %w_up groups %counts : !x, tensor<4x32x64xbf16>
  %hidden = arith.mulf %silu, %up : !h
  %down = moe.expert_matmul %hidden, %w_down groups %counts : !h, tensor<4x64x32xbf16>
  %y = moe.combine %down at %slots weights %weights
      : !x, tensor<?x2xi32>, tensor<?x2xf32>
  return %y : !x
}
