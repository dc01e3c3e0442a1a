// RUN: moe-opt %s --moe-lower=target=cuda:sm_80 | FileCheck %s --check-prefixes=CHECK,NCCL
// RUN: moe-opt %s --moe-lower=target=cpu:avx2 | FileCheck %s --check-prefixes=CHECK,MPI

// The counts are shared once, and serve both ways.

// CHECK-LABEL: llvm.func @moe_run_0(
// CHECK:         llvm.call @moe_share_counts(
// CHECK:         llvm.call @moe_all_to_all(
// NCCL:          llvm.call @moe_cuStreamWaitEvent(
// MPI:           llvm.call @moe_MPI_Testall(
// CHECK-NOT:     llvm.call @moe_share_counts(
// CHECK:         llvm.call @moe_all_to_all_back(
// NCCL:          llvm.call @moe_cuStreamWaitEvent(
// MPI:           llvm.call @moe_MPI_Testall(

// An exchange is one group, with a loop of sends and a loop of receives.

// CHECK-LABEL: llvm.func internal @moe_all_to_all(
// NCCL:          llvm.call @moe_ncclGroupStart(
// CHECK:         llvm.cond_br
// NCCL:          llvm.call @moe_ncclSend(
// MPI:           llvm.call @moe_MPI_Isend(
// CHECK:         llvm.cond_br
// NCCL:          llvm.call @moe_ncclRecv(
// MPI:           llvm.call @moe_MPI_Irecv(
// NCCL:          llvm.call @moe_ncclGroupEnd(
// CHECK:         llvm.return
func.func @there_and_back(%rows: tensor<?x8xf32>, %counts: tensor<6xi32>,
                          %weights: tensor<3x5x8xf32>) -> tensor<?x5xf32> {
  %local, %sizes = moe.all_to_all %rows, %counts ranks 2 : tensor<?x8xf32>, tensor<6xi32>
  %out = moe.expert_matmul %local, %weights groups %sizes : tensor<?x8xf32>, tensor<3x5x8xf32>
  %home:2 = moe.all_to_all back %out, %counts ranks 2 : tensor<?x5xf32>, tensor<6xi32>
  return %home#0 : tensor<?x5xf32>
}

// A fixed size needs no counts, so the host waits for nothing.

// CHECK-LABEL: llvm.func @moe_run_1(
// CHECK-NOT:     llvm.call @moe_share_counts(
// CHECK:         llvm.call @moe_all_to_all(
func.func @fixed_size(%rows: tensor<6x8xbf16>) -> tensor<6x8xbf16> {
  %swapped = moe.all_to_all %rows ranks 2 : tensor<6x8xbf16>
  return %swapped : tensor<6x8xbf16>
}
