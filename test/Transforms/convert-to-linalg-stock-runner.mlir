// After the conversion, nothing of this project is needed to run a layer.

// RUN: moe-opt %s --convert-moe-to-linalg \
// RUN: | mlir-opt --one-shot-bufferize=bufferize-function-boundaries \
// RUN:     --convert-linalg-to-loops --expand-strided-metadata --lower-affine \
// RUN:     --convert-scf-to-cf --convert-to-llvm --reconcile-unrealized-casts \
// RUN: | mlir-runner --entry-point-result=void \
// RUN:     --shared-libs=%{runner_utils},%{c_runner_utils} \
// RUN: | FileCheck %s

func.func private @printMemrefF32(tensor<*xf32>)

// Expert e multiplies by 10^e. Token 1 has a masked expert, and token 2 finds
// expert 0 full and so keeps half of its weight.
// CHECK: sizes = [3, 2]
// CHECK-NEXT: [50.5, 101]
// CHECK-NEXT: [3, 4]
// CHECK-NEXT: [25, 30]
func.func @main() {
  %x = arith.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]> : tensor<3x2xf32>
  %logits = arith.constant dense<[
      [1.0, 0.0, 1.0], [2.0, 0xFF800000, 0xFF800000], [3.0, 3.0, 0.0]]> : tensor<3x3xf32>
  %w = arith.constant dense<[[[1.0, 0.0], [0.0, 1.0]], [[10.0, 0.0], [0.0, 10.0]],
                             [[100.0, 0.0], [0.0, 100.0]]]> : tensor<3x2x2xf32>
  %ids, %weights = moe.gate %logits top_k 2 renormalize sum capacity 2 : tensor<3x3xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 3
      : tensor<3x2xf32>, tensor<3x2xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<6x2xf32>, tensor<3x2x2xf32>
  %y = moe.combine %out at %slots weights %weights
      : tensor<6x2xf32>, tensor<3x2xi32>, tensor<3x2xf32>
  %unranked = tensor.cast %y : tensor<3x2xf32> to tensor<*xf32>
  call @printMemrefF32(%unranked) : (tensor<*xf32>) -> ()
  return
}
