// What ops read, counting what their regions capture.

#ifndef MOE_TRANSFORMS_OPERANDS_H
#define MOE_TRANSFORMS_OPERANDS_H

#include "mlir/Transforms/RegionUtils.h"

namespace moe {

inline llvm::SetVector<mlir::Value> getInputs(mlir::Operation *op) {
  llvm::SetVector<mlir::Value> inputs(llvm::from_range, op->getOperands());
  mlir::getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

/// Whether any of `values` is computed by or from `op`, in its block.
inline bool dependOn(mlir::ValueRange values, mlir::Operation *op) {
  llvm::SetVector<mlir::Value> seen(llvm::from_range, values);
  for (size_t i = 0; i < seen.size(); ++i) {
    mlir::Operation *producer = seen[i].getDefiningOp();
    if (producer == op)
      return true;
    if (producer && producer->getBlock() == op->getBlock() &&
        op->isBeforeInBlock(producer))
      seen.insert_range(getInputs(producer));
  }
  return false;
}

} // namespace moe

#endif // MOE_TRANSFORMS_OPERANDS_H
