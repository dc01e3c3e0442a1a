// One MoE layer of Qwen3-30B-A3B: 128 SwiGLU experts, 8 for each token.

!tokens = tensor<?x2048xbf16>
!hidden = tensor<?x768xbf16>
!logits = tensor<?x128xf32>

func.func @layer(
    %x: !tokens {moe.name = "x"},
    %router: tensor<128x2048xbf16> {moe.name = "router"},
    %w_gate: tensor<128x768x2048xbf16> {moe.name = "gate_proj"},
    %w_up: tensor<128x768x2048xbf16> {moe.name = "up_proj"},
    %w_down: tensor<128x2048x768xbf16> {moe.name = "down_proj"})
    -> (!tokens {moe.name = "y"}) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %c0 : !tokens
  %zeros = tensor.splat %zero[%tokens] : !logits
  %logits = linalg.contract indexing_maps = [
      affine_map<(t, e, h) -> (t, h)>, affine_map<(t, e, h) -> (e, h)>,
      affine_map<(t, e, h) -> (t, e)>]
      ins(%x, %router : !tokens, tensor<128x2048xbf16>)
      outs(%zeros : !logits) -> !logits

  %ids, %weights = moe.gate %logits top_k 8 renormalize sum : !logits
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 128
      : !tokens, tensor<?x8xi32>
  %gate = moe.expert_matmul %rows, %w_gate groups %counts
      : !tokens, tensor<128x768x2048xbf16>
  %up = moe.expert_matmul %rows, %w_up groups %counts
      : !tokens, tensor<128x768x2048xbf16>

  // silu(gate) * up. Any elementwise ops fuse as these do.
  %hidden = linalg.map ins(%gate, %up : !hidden, !hidden) outs(%gate : !hidden)
    (%g: bf16, %u: bf16, %out: bf16) {
      %one = arith.constant 1.0 : bf16
      %minus = arith.negf %g : bf16
      %exp = math.exp %minus : bf16
      %divisor = arith.addf %exp, %one : bf16
      %silu = arith.divf %g, %divisor : bf16
      %product = arith.mulf %silu, %u : bf16
      linalg.yield %product : bf16
    }

  %down = moe.expert_matmul %hidden, %w_down groups %counts
      : !hidden, tensor<128x2048x768xbf16>
  %y = moe.combine %down at %slots weights %weights
      : !tokens, tensor<?x8xi32>, tensor<?x8xf32>
  return %y : !tokens
}
