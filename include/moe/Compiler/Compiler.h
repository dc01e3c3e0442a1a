// From a module of MoE layers to code. Failures are reported as diagnostics.

#ifndef MOE_COMPILER_COMPILER_H
#define MOE_COMPILER_COMPILER_H

#include "moe/Codegen/Tuning.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/DialectRegistry.h"

#include <string>

namespace moe {

/// Adds the dialects that input may use, and what compiling them needs.
void registerDialects(mlir::DialectRegistry &registry);

/// Registers every pass and pipeline of the project for command lines.
void registerPasses();

enum class Output { SharedObject, LLVM, PTX, Plan };

/// Compiles the public functions of `module`, which is left as it is, and
/// returns the bytes of the output. `target` is `cpu` (the host), `cpu:ISA` or
/// `cuda:sm_NN`. Plain `cuda` gives code that runs on any supported GPU.
mlir::FailureOr<std::string> compile(mlir::ModuleOp module,
                                     llvm::StringRef target, Output output,
                                     const Tuning &tuning = {});

/// The plans that each matmul stage of `function` can have, in the order of the
/// stages, when its arguments have these first sizes. Empty for a target that
/// has nothing to tune.
mlir::FailureOr<std::vector<Candidates>>
listCandidates(mlir::ModuleOp module, llvm::StringRef target,
               llvm::StringRef function, llvm::ArrayRef<int64_t> argumentRows);

} // namespace moe

#endif // MOE_COMPILER_COMPILER_H
