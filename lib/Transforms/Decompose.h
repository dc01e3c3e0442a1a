// What the files of `--moe-decompose` share with each other and the reference.

#ifndef MOE_LIB_TRANSFORMS_DECOMPOSE_H
#define MOE_LIB_TRANSFORMS_DECOMPOSE_H

#include "Generics.h"

namespace moe {

/// Does the work of `--moe-decompose` on everything under `root`.
void decompose(mlir::Operation *root);

/// Builds a gate's results, and leaves the op in place.
llvm::SmallVector<mlir::Value> expandGate(GenericBuilder &b, GateOp op);

mlir::Value expandRandom(GenericBuilder &b, RandomOp op);
/// One element of `moe.random`, in (0, 1), for a generic's body.
mlir::Value emitUniform(GenericBuilder &b, mlir::Value seed, uint32_t stream,
                        mlir::Value token, mlir::Value column);
mlir::Value emitGumbel(GenericBuilder &b, mlir::Value uniform);

/// `rows` in the type of `fill`, which is all that a masked token's row holds.
mlir::Value emitMask(GenericBuilder &b, mlir::Value rows, mlir::Value mask,
                     mlir::TypedAttr fill);

/// Passes `ids` through `moe.check_index`, into an i32 tensor of `sizes`.
mlir::Value emitIdCheck(GenericBuilder &b, mlir::Value ids, int64_t experts,
                        GenericBuilder::Sizes sizes);

/// If `ids` is another tensor with some routes emptied, returns that tensor.
mlir::Value getIdsBeforeDrops(mlir::Value ids);

/// Erases each `moe.detach` and `moe.fan_out`, once no gradient is left to
/// derive.
void removeGradientMarks(mlir::Operation *root);

/// Makes each stage and exchange run where it stands again.
void removeSchedule(mlir::Operation *root);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_DECOMPOSE_H
