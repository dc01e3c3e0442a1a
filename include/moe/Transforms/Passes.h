// The passes and pipelines that do not depend on a target.

#ifndef MOE_TRANSFORMS_PASSES_H
#define MOE_TRANSFORMS_PASSES_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/Pass.h"
#include "moe/Dialect/Ranks.h"

namespace moe {

#define GEN_PASS_DECL
#include "moe/Transforms/Passes.h.inc"

/// The attribute in which memory planning records a stage's buffers.
inline constexpr llvm::StringLiteral buffersAttrName = "moe.buffers";

/// Whether `op` has kernels or messages of its own in fused IR.
inline bool isStage(mlir::Operation *op) {
  return isCollective(op) ||
         llvm::isa<KeepBestOp, MatmulStageOp, OuterProductOp, RowStageOp,
                   RouteOp, SinkhornOp>(op);
}

/// The stage that runs right after `op`, or null if there is none or if the
/// schedule has a say.
inline mlir::Operation *getNextStage(mlir::Operation *op) {
  mlir::Operation *next = op;
  do
    next = next->getNextNode();
  while (next && !isStage(next) && !isScheduleOp(next));
  return next && isStage(next) && !isDeferred(op) && !isDeferred(next)
             ? next
             : nullptr;
}

/// Adds the passes that leave a layer as primitives and generics.
void buildNormalizePipeline(mlir::OpPassManager &pm);

/// Adds the passes from there to stages.
void buildStagePipeline(mlir::OpPassManager &pm);

/// Adds `--moe-fuse`, which is both of those.
void buildFusePipeline(mlir::OpPassManager &pm);

/// Adds `--moe-pipeline`, which fuses and then schedules with these options.
void buildOverlapPipeline(mlir::OpPassManager &pm,
                          const SchedulePassOptions &options);

/// Registers these passes and pipelines for command lines.
void registerTransforms();

} // namespace moe

#endif // MOE_TRANSFORMS_PASSES_H
