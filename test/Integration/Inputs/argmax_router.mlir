// A router with no moe.gate, whose bf16 scores often tie once they are rounded.
!x = tensor<?x32xbf16>
!scores = tensor<?x64xbf16>
#all = affine_map<(t, e) -> (t, e)>
#token = affine_map<(t, e) -> (t)>

func.func @f(%x: !x, %router: tensor<32x64xbf16>, %w: tensor<64x32x32xbf16>) -> !x {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : bf16
  %lowest = arith.constant 0xFF80 : bf16
  %first = arith.constant 0 : i32
  %n = tensor.dim %x, %c0 : !x
  %zeros = tensor.splat %zero[%n] : !scores
  %logits = linalg.matmul ins(%x, %router : !x, tensor<32x64xbf16>) outs(%zeros : !scores) -> !scores
  %scores = math.tanh %logits : !scores
  %lowests = tensor.splat %lowest[%n] : tensor<?xbf16>
  %firsts = tensor.splat %first[%n] : tensor<?xi32>
  %best:2 = linalg.generic
      {indexing_maps = [#all, #token, #token], iterator_types = ["parallel", "reduction"]}
      ins(%scores : !scores) outs(%lowests, %firsts : tensor<?xbf16>, tensor<?xi32>) {
  ^bb0(%score: bf16, %top: bf16, %id: i32):
    %e = linalg.index 1 : index
    %here = arith.index_cast %e : index to i32
    %wins = arith.cmpf ogt, %score, %top : bf16
    %new_top = arith.select %wins, %score, %top : bf16
    %new_id = arith.select %wins, %here, %id : i32
    linalg.yield %new_top, %new_id : bf16, i32
  } -> (tensor<?xbf16>, tensor<?xi32>)
  %ids = tensor.expand_shape %best#1 [[0, 1]] output_shape [%n, 1]
      : tensor<?xi32> into tensor<?x1xi32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 64 : !x, tensor<?x1xi32>
  %h = moe.expert_matmul %rows, %w groups %counts : !x, tensor<64x32x32xbf16>
  %y = moe.combine %h at %slots : !x, tensor<?x1xi32>
  return %y : !x
}
