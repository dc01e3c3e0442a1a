// The back ends. Each generates its kernels into `module`.

#ifndef MOE_LIB_CODEGEN_BACKENDS_H
#define MOE_LIB_CODEGEN_BACKENDS_H

#include "Host.h"
#include "moe/Codegen/Target.h"
#include "moe/Codegen/Tuning.h"

namespace moe {

std::unique_ptr<Backend> createCpuBackend(mlir::ModuleOp module,
                                          const Isa &isa);
std::unique_ptr<Backend> createCudaBackend(mlir::ModuleOp module,
                                           const Target &target,
                                           const Tuning &tuning);

} // namespace moe

#endif // MOE_LIB_CODEGEN_BACKENDS_H
