// Applies patterns until none matches.

#ifndef MOE_TRANSFORMS_REWRITE_H
#define MOE_TRANSFORMS_REWRITE_H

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

} // namespace moe

#endif // MOE_TRANSFORMS_REWRITE_H
