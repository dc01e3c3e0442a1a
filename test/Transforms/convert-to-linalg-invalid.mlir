// RUN: moe-opt %s --convert-moe-to-linalg --split-input-file --verify-diagnostics

func.func @several_ranks(%rows: tensor<?x5xf32>, %counts: tensor<4xi32>) {
  // expected-error @below {{has 2 ranks, but the reference runs on one}}
  %0:2 = moe.all_to_all %rows, %counts ranks 2 : tensor<?x5xf32>, tensor<4xi32>
  return
}

// -----

func.func @already_fused(%keys: tensor<?x8xf32>) -> tensor<?x2xi32> {
  // expected-error @below {{is made by fusion, but the reference takes IR from before it}}
  %ids = moe.row_stage -> tensor<?x2xi32> {
    %best = moe.top_k %keys k 2 : tensor<?x8xf32>
    moe.yield %best : tensor<?x2xi32>
  }
  return %ids : tensor<?x2xi32>
}
