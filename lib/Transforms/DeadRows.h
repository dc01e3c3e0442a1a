// A product's dead rows are zero, but a stage does not write them unless it is
// told to. So it matters where they can be seen.

#ifndef MOE_LIB_TRANSFORMS_DEADROWS_H
#define MOE_LIB_TRANSFORMS_DEADROWS_H

#include "moe/Dialect/MoEOps.h"

namespace moe {

/// Whether any result could depend on the rows of `tensor` that `counts` leaves
/// dead.
bool showsDeadRows(mlir::Value tensor, mlir::Value counts);

/// Puts `moe.zero_dead_rows` between a product and each reader that shows them.
void maskDeadRows(ExpertMatmulOp op);

/// The counts of one of `products`, if `value` has its rows and nothing can see
/// the dead ones. Otherwise null.
mlir::Value findHidingCounts(mlir::Value value,
                             llvm::ArrayRef<ExpertMatmulOp> products);

/// `rows` with zeros for dead rows that nothing will read. Where most rows are
/// dead, `dropNeedlessZeros` leaves them unwritten instead.
mlir::Value hideDeadRows(mlir::ImplicitLocOpBuilder &b, mlir::Value rows,
                         mlir::Value counts);
void dropNeedlessZeros(ZeroDeadRowsOp op);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_DEADROWS_H
