// What train.c runs: a small MoE with its losses, and the optimiser's step.
// `moe-compile --grad --function model` derives the backward pass.

!tokens = tensor<?x16xf32>
!hidden = tensor<?x32xf32>
!logits = tensor<?x8xf32>
!router = tensor<16x8xf32>
!up = tensor<8x32x16xf32>
!down = tensor<8x16x32xf32>

func.func @model(
    %x: !tokens {moe.name = "x"}, %target: !tokens {moe.name = "target"},
    %router: !router {moe.name = "weight.router"},
    %w_up: !up {moe.name = "weight.up"}, %w_down: !down {moe.name = "weight.down"})
    -> (tensor<f32> {moe.name = "squared_error"},
        tensor<f32> {moe.name = "balance_loss"},
        tensor<8xi32> {moe.name = "counts"}) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %c0 : !tokens
  %zeros = tensor.splat %zero[%tokens] : !logits
  %logits = linalg.matmul ins(%x, %router : !tokens, !router)
      outs(%zeros : !logits) -> !logits
  %ids, %weights, %balance = moe.gate %logits top_k 2 renormalize sum
      returns(all_choices_loss) : !logits

  %rows, %counts, %slots = moe.dispatch %x by %ids experts 8
      : !tokens, tensor<?x2xi32>
  %up = moe.expert_matmul %rows, %w_up groups %counts : !tokens, !up
  %hidden = math.tanh %up : !hidden
  %down = moe.expert_matmul %hidden, %w_down groups %counts : !hidden, !down
  %y = moe.combine %down at %slots weights %weights
      : !tokens, tensor<?x2xi32>, tensor<?x2xf32>

  %errors = arith.subf %y, %target : !tokens
  %squares = arith.mulf %errors, %errors : !tokens
  %none = tensor.splat %zero : tensor<f32>
  %error = linalg.reduce { arith.addf } ins(%squares : !tokens)
      outs(%none : tensor<f32>) dimensions = [0, 1]
  return %error, %balance, %counts : tensor<f32>, tensor<f32>, tensor<8xi32>
}

// Gradient descent. The caller has scaled the gradients by the learning rate,
// and lets each new weight take the memory of the old one.
func.func @update(
    %router: !router {moe.name = "weight.router"},
    %up: !up {moe.name = "weight.up"}, %down: !down {moe.name = "weight.down"},
    %d_router: !router {moe.name = "grad.weight.router"},
    %d_up: !up {moe.name = "grad.weight.up"},
    %d_down: !down {moe.name = "grad.weight.down"})
    -> (!router {moe.name = "weight.router"}, !up {moe.name = "weight.up"},
        !down {moe.name = "weight.down"}) {
  %new_router = arith.subf %router, %d_router : !router
  %new_up = arith.subf %up, %d_up : !up
  %new_down = arith.subf %down, %d_down : !down
  return %new_router, %new_up, %new_down : !router, !up, !down
}
