// The ops whose results decide which experts are chosen.

#ifndef MOE_TRANSFORMS_SELECTIONS_H
#define MOE_TRANSFORMS_SELECTIONS_H

#include "mlir/IR/Operation.h"
#include "llvm/ADT/SetVector.h"

namespace moe {

/// The ops under `root` that a selection depends on, back to the previous
/// experts.
llvm::SetVector<mlir::Operation *> findSelectingOps(mlir::Operation *root);

} // namespace moe

#endif // MOE_TRANSFORMS_SELECTIONS_H
