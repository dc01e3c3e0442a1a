// What the files of `--moe-decompose` share with each other and the reference.

#ifndef MOE_LIB_TRANSFORMS_DECOMPOSE_H
#define MOE_LIB_TRANSFORMS_DECOMPOSE_H

#include "Generics.h"

namespace moe {

/// Does the work of `--moe-decompose` on everything under `root`.
void decompose(mlir::Operation *root);

/// Builds a gate's ids and weights, and leaves the op in place.
llvm::SmallVector<mlir::Value> expandGate(GenericBuilder &b, GateOp op);

/// Passes `ids` through `moe.check_index`, into an i32 tensor of `sizes`.
mlir::Value emitIdCheck(GenericBuilder &b, mlir::Value ids, int64_t experts,
                        GenericBuilder::Sizes sizes);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_DECOMPOSE_H
