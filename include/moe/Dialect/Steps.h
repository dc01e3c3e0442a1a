// The functions that `moe.follows` chains into a training step.

#ifndef MOE_DIALECT_STEPS_H
#define MOE_DIALECT_STEPS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "moe/Dialect/MoEOps.h"

namespace moe {

/// The function that runs after `earlier`, or null.
inline mlir::func::FuncOp findFollower(mlir::func::FuncOp earlier) {
  for (auto function : earlier->getBlock()->getOps<mlir::func::FuncOp>())
    if (function->getAttr(MoEDialect::followsAttrName) ==
        mlir::SymbolRefAttr::get(earlier))
      return function;
  return nullptr;
}

inline bool isPartOfStep(mlir::func::FuncOp function) {
  return function->hasAttr(MoEDialect::followsAttrName) ||
         findFollower(function);
}

} // namespace moe

#endif // MOE_DIALECT_STEPS_H
