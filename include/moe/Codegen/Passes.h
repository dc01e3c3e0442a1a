// The passes and the pipeline from stages to the LLVM dialect.

#ifndef MOE_CODEGEN_PASSES_H
#define MOE_CODEGEN_PASSES_H

#include "moe/Codegen/Target.h"
#include "moe/Codegen/Tuning.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/Pass.h"

namespace moe {

#define GEN_PASS_DECL
#include "moe/Codegen/Passes.h.inc"

std::unique_ptr<mlir::Pass> createGeneratePass(GeneratePassOptions options,
                                               Tuning tuning);

/// `Target::parse`, with a diagnostic at `loc`.
mlir::FailureOr<Target> parseTarget(llvm::StringRef text, mlir::Location loc);

/// Adds `--moe-lower`: everything from a user's layer to the LLVM dialect.
void buildLowerPipeline(mlir::OpPassManager &pm, llvm::StringRef target,
                        const Tuning &tuning = {});

/// Registers these passes and `--moe-lower` for command lines.
void registerCodegen();

} // namespace moe

#endif // MOE_CODEGEN_PASSES_H
