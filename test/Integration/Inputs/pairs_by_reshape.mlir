// Interleaved gate and up columns, told apart by a reshape.
func.func @f(%x: tensor<?x24xf32>, %logits: tensor<?x4xf32>, %w: tensor<4x40x24xf32>)
    -> tensor<?x20xf32> {
  %c0 = arith.constant 0 : index
  %ids, %p = moe.gate %logits top_k 2 : tensor<?x4xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : tensor<?x24xf32>, tensor<?x2xi32>
  %both = moe.expert_matmul %rows, %w groups %counts : tensor<?x24xf32>, tensor<4x40x24xf32>
  %n = tensor.dim %both, %c0 : tensor<?x40xf32>
  %pairs = tensor.expand_shape %both [[0], [1, 2]] output_shape [%n, 20, 2]
      : tensor<?x40xf32> into tensor<?x20x2xf32>
  %g = tensor.extract_slice %pairs[0, 0, 0] [%n, 20, 1] [1, 1, 1]
      : tensor<?x20x2xf32> to tensor<?x20xf32>
  %u = tensor.extract_slice %pairs[0, 0, 1] [%n, 20, 1] [1, 1, 1]
      : tensor<?x20x2xf32> to tensor<?x20xf32>
  %h = arith.mulf %g, %u : tensor<?x20xf32>
  %y = moe.combine %h at %slots weights %p : tensor<?x20xf32>, tensor<?x2xi32>, tensor<?x2xf32>
  return %y : tensor<?x20xf32>
}
