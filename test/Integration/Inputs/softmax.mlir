// Along the tokens, whose number is dynamic, and along a row.
!x = tensor<?x24xf16>

func.func @f(%x: !x) -> (!x, !x) {
  %down = linalg.softmax dimension(0) ins(%x : !x) outs(%x : !x) -> !x
  %across = linalg.softmax dimension(1) ins(%x : !x) outs(%x : !x) -> !x
  return %down, %across : !x, !x
}
