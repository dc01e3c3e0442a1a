// The ops that can be written as `linalg.generic`.

#ifndef MOE_LIB_TRANSFORMS_EXPANSIONS_H
#define MOE_LIB_TRANSFORMS_EXPANSIONS_H

#include "moe/Dialect/MoEOps.h"

namespace moe {

/// Each builds generics that compute the op's result, and leaves the op in
/// place. The indices must be known to be in range, and the operands to agree
/// in their number of tokens.
mlir::Value expand(mlir::OpBuilder &builder, GatherOp op);
mlir::Value expand(mlir::OpBuilder &builder, CombineOp op);
mlir::Value expand(mlir::OpBuilder &builder, RouteDotOp op);
mlir::Value expand(mlir::OpBuilder &builder, JoinOp op);
mlir::Value expand(mlir::OpBuilder &builder, ZeroDeadRowsOp op);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_EXPANSIONS_H
