// Describes a function to the runtime, as moe/ModuleABI.h lays down.

#ifndef MOE_LIB_CODEGEN_MANIFEST_H
#define MOE_LIB_CODEGEN_MANIFEST_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/JSON.h"

namespace moe {

/// Fails with a diagnostic if the runtime could not call `function`.
mlir::FailureOr<llvm::json::Object>
describeFunction(mlir::func::FuncOp function,
                 llvm::ArrayRef<int64_t> packedBytes);

/// Adds the module's grid, if it has several ranks.
void describeGrid(mlir::ModuleOp module, llvm::json::Object &manifest);

} // namespace moe

#endif // MOE_LIB_CODEGEN_MANIFEST_H
