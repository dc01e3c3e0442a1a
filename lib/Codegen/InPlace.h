// Which arguments' memory a function's results may take.

#ifndef MOE_LIB_CODEGEN_INPLACE_H
#define MOE_LIB_CODEGEN_INPLACE_H

#include "mlir/IR/Value.h"

namespace moe {

/// Whether `result`, which a stage makes, may be written over `argument`: each
/// element of that is read only to make the same element of the result. Every
/// kernel reads such an element before it writes it, and never again.
bool canOverwrite(mlir::OpResult result, mlir::BlockArgument argument);

} // namespace moe

#endif // MOE_LIB_CODEGEN_INPLACE_H
