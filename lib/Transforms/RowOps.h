// What a row stage can hold, and how a function is made ready to be cut up.

#ifndef MOE_LIB_TRANSFORMS_ROWOPS_H
#define MOE_LIB_TRANSFORMS_ROWOPS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace moe {

/// Undoes earlier row stages, moves scalars into the bodies that use them, and
/// copies tensors that kernels or the caller need dense. Then reports whatever
/// no kernel can be generated for.
mlir::LogicalResult prepareRowOps(mlir::func::FuncOp function);

/// Makes a body compute the scalars that it uses, as nothing runs outside
/// kernels.
void sinkScalars(mlir::linalg::GenericOp op);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_ROWOPS_H
