// The slice moves up through 24 ops, half of whose results have two users.
!x = tensor<?x40xf32>

func.func @f(%v0: !x) -> tensor<?x10xf32> {
  %t0 = math.tanh %v0 : !x
  %v1 = arith.addf %t0, %v0 : !x
  %t1 = math.tanh %v1 : !x
  %v2 = arith.addf %t1, %v1 : !x
  %t2 = math.tanh %v2 : !x
  %v3 = arith.addf %t2, %v2 : !x
  %t3 = math.tanh %v3 : !x
  %v4 = arith.addf %t3, %v3 : !x
  %t4 = math.tanh %v4 : !x
  %v5 = arith.addf %t4, %v4 : !x
  %t5 = math.tanh %v5 : !x
  %v6 = arith.addf %t5, %v5 : !x
  %t6 = math.tanh %v6 : !x
  %v7 = arith.addf %t6, %v6 : !x
  %t7 = math.tanh %v7 : !x
  %v8 = arith.addf %t7, %v7 : !x
  %t8 = math.tanh %v8 : !x
  %v9 = arith.addf %t8, %v8 : !x
  %t9 = math.tanh %v9 : !x
  %v10 = arith.addf %t9, %v9 : !x
  %t10 = math.tanh %v10 : !x
  %v11 = arith.addf %t10, %v10 : !x
  %t11 = math.tanh %v11 : !x
  %v12 = arith.addf %t11, %v11 : !x
  %c0 = arith.constant 0 : index
  %n = tensor.dim %v0, %c0 : !x
  %y = tensor.extract_slice %v12[0, 3] [%n, 10] [1, 3] : !x to tensor<?x10xf32>
  return %y : tensor<?x10xf32>
}
