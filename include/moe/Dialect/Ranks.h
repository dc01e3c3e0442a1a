// What a program says about the ranks that run it.

#ifndef MOE_DIALECT_RANKS_H
#define MOE_DIALECT_RANKS_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "moe/Dialect/MoEOps.h"

namespace moe {

/// The module's `moe.grid`, or else the least that its collectives need.
GridAttr getGrid(mlir::ModuleOp module);

/// The function's `moe.pipeline`, or else one that cuts nothing.
PipelineAttr getPipeline(mlir::FunctionOpInterface function);

/// The `moe.placement`, or else `tokens` for a dynamic number of rows, `whole`
/// for another argument and `local` for another result.
PlacementAttr getArgumentPlacement(mlir::FunctionOpInterface function,
                                   unsigned index);
PlacementAttr getResultPlacement(mlir::FunctionOpInterface function,
                                 unsigned index);

inline bool isCollective(mlir::Operation *op) {
  return llvm::isa<AllToAllOp, AllReduceOp>(op);
}

inline bool isScheduleOp(mlir::Operation *op) {
  return llvm::isa<ShareCountsOp, StartOp, WaitOp, RunOp>(op);
}

/// The schedule's ops that name `op` as their subject, in no order.
llvm::SmallVector<mlir::Operation *> getScheduleOps(mlir::Operation *op);

/// Whether `op` runs where the schedule says, and not where it stands.
inline bool isDeferred(mlir::Operation *op) {
  return !getScheduleOps(op).empty();
}

} // namespace moe

#endif // MOE_DIALECT_RANKS_H
