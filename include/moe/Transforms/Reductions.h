// Reductions whose terms may be combined in another order than their loops'.

#ifndef MOE_TRANSFORMS_REDUCTIONS_H
#define MOE_TRANSFORMS_REDUCTIONS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace moe {

/// The sum, maximum or such that alone updates a result of `op`, or null.
mlir::Operation *getCombiner(mlir::linalg::GenericOp op, unsigned result);

/// If `op` reduces over the tokens, replaces it by parallel generics: one that
/// reduces each of a fixed number of parts, and one that combines the parts in
/// order. Its indexing maps must be projections.
void splitTokenReduction(mlir::linalg::GenericOp op);

} // namespace moe

#endif // MOE_TRANSFORMS_REDUCTIONS_H
