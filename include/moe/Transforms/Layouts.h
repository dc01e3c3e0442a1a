// The exchanges that share their counts, and the parts that they are cut into.

#ifndef MOE_TRANSFORMS_LAYOUTS_H
#define MOE_TRANSFORMS_LAYOUTS_H

#include "moe/Dialect/Ranks.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

/// The first exchange of each layout in a function.
inline llvm::SmallVector<AllToAllOp> listLayouts(mlir::func::FuncOp function) {
  llvm::SmallVector<AllToAllOp> firsts;
  for (auto exchange : function.getOps<AllToAllOp>())
    if (llvm::none_of(firsts, [&](AllToAllOp first) {
          return first.sharesLayoutWith(exchange);
        }))
      firsts.push_back(exchange);
  return firsts;
}

/// Replaces the fields of the function's `moe.pipeline` whose new value is not
/// 0.
mlir::LogicalResult adjustPipeline(mlir::func::FuncOp function, int64_t chunks,
                                   int64_t groups, int64_t streams);

/// How the function's `moe.pipeline` cuts an exchange.
struct Cuts {
  explicit Cuts(AllToAllOp op) {
    if (!op.getTokens())
      return;
    PipelineAttr pipeline =
        getPipeline(op->getParentOfType<mlir::func::FuncOp>());
    chunks = pipeline.getChunks();
    groups = std::min(pipeline.getGroups(), op.getExpertsPerRank());
  }

  int64_t chunks = 1, groups = 1;
};

/// Whether `counts` are the rows of experts' products, in fused IR.
inline bool groupsProducts(mlir::Value counts) {
  return llvm::any_of(counts.getUsers(),
                      llvm::IsaPred<MatmulStageOp, OuterProductOp>);
}

} // namespace moe

#endif // MOE_TRANSFORMS_LAYOUTS_H
