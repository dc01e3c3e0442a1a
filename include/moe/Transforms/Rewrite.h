// Applies patterns until none matches.

#ifndef MOE_TRANSFORMS_REWRITE_H
#define MOE_TRANSFORMS_REWRITE_H

#include "moe/Transforms/Extent.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace moe {

/// Upstream's driver stops silently after ten sweeps, and a rewrite that moves
/// along a chain of ops may need one for each op.
inline mlir::LogicalResult rewriteFully(mlir::Operation *op,
                                        mlir::RewritePatternSet patterns) {
  constexpr int64_t maxSweeps = 1000;
  if (succeeded(mlir::applyPatternsGreedily(
          op, std::move(patterns),
          mlir::GreedyRewriteConfig().setMaxIterations(maxSweeps))))
    return mlir::success();
  return mlir::emitError(op->getLoc(),
                         "a chain of ops is too long to rewrite in ")
         << maxSweeps << " sweeps";
}

/// Applies `patterns`, resolves sizes, merges what is computed twice and
/// deletes what is unused.
inline mlir::LogicalResult simplify(mlir::Operation *op,
                                    mlir::RewritePatternSet patterns) {
  populateResolveDimPatterns(patterns);
  if (failed(rewriteFully(op, std::move(patterns))))
    return mlir::failure();
  mlir::IRRewriter rewriter(op->getContext());
  mlir::DominanceInfo dominance;
  mlir::eliminateCommonSubExpressions(rewriter, dominance, op);
  return mlir::success();
}

inline mlir::LogicalResult simplify(mlir::Operation *op) {
  return simplify(op, mlir::RewritePatternSet(op->getContext()));
}

} // namespace moe

#endif // MOE_TRANSFORMS_REWRITE_H
