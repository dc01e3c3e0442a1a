// The `moe` dialect and its ops.

#ifndef MOE_DIALECT_MOEOPS_H
#define MOE_DIALECT_MOEOPS_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "moe/Dialect/MoEDialect.h.inc"
#include "moe/Dialect/MoEEnums.h.inc"

namespace moe {

/// The order in which this rank enters collectives.
struct CommunicatorResource
    : mlir::SideEffects::Resource::Base<CommunicatorResource> {
  llvm::StringRef getName() final { return "moe.communicator"; }
};

/// The layout in which the same weights are their transpose.
inline Layout flip(Layout layout) {
  return layout == Layout::OutIn ? Layout::InOut : Layout::OutIn;
}

/// The axis of weights of this rank that a product sums over.
inline unsigned getDepthAxis(Layout layout, unsigned rank) {
  return layout == Layout::OutIn ? rank - 1 : rank - 2;
}

/// The axis of weights of this rank that gives a product's columns.
inline unsigned getWidthAxis(Layout layout, unsigned rank) {
  return layout == Layout::OutIn ? rank - 2 : rank - 1;
}

} // namespace moe

#define GET_ATTRDEF_CLASSES
#include "moe/Dialect/MoEAttributes.h.inc"

#define GET_OP_CLASSES
#include "moe/Dialect/MoEOps.h.inc"

#endif // MOE_DIALECT_MOEOPS_H
