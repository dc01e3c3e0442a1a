// The functions that a compiled module exports for one of the user's.

#ifndef MOE_LIB_CODEGEN_ENTRYPOINTS_H
#define MOE_LIB_CODEGEN_ENTRYPOINTS_H

#include "Host.h"
#include "moe/Codegen/Target.h"

namespace moe {

/// Adds `moe_workspace_N` and `moe_run_N` to `output`.
void defineEntryPoints(mlir::ModuleOp output, mlir::func::FuncOp function,
                       unsigned number, Backend &backend, const Target &target);

} // namespace moe

#endif // MOE_LIB_CODEGEN_ENTRYPOINTS_H
