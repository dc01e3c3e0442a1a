// The names by which a function's arguments and results bind to tensors.

#ifndef MOE_DIALECT_NAMES_H
#define MOE_DIALECT_NAMES_H

#include "mlir/Interfaces/FunctionInterfaces.h"
#include "moe/Dialect/MoEOps.h"

namespace moe {

/// The argument's `moe.name`, or else `argN`.
inline std::string getArgumentName(mlir::FunctionOpInterface function,
                                   unsigned index) {
  auto name = function.getArgAttrOfType<mlir::StringAttr>(
      index, MoEDialect::nameAttrName);
  return name ? name.str() : "arg" + std::to_string(index);
}

/// The result's `moe.name`, or else `resultN`.
inline std::string getResultName(mlir::FunctionOpInterface function,
                                 unsigned index) {
  auto name = function.getResultAttrOfType<mlir::StringAttr>(
      index, MoEDialect::nameAttrName);
  return name ? name.str() : "result" + std::to_string(index);
}

} // namespace moe

#endif // MOE_DIALECT_NAMES_H
