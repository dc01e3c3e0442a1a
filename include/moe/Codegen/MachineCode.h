// From the LLVM dialect to text or machine code.

#ifndef MOE_CODEGEN_MACHINECODE_H
#define MOE_CODEGEN_MACHINECODE_H

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/BuiltinOps.h"

namespace llvm {
class TargetMachine;
} // namespace llvm

namespace moe {

/// The global that holds a CUDA module's kernels, and the nested module that
/// holds them until then.
inline constexpr llvm::StringLiteral ptxSymbol = "moe_ptx";

enum class CodeForm { OptimizedIR, Assembly, Object };

mlir::FailureOr<std::string>
emitCode(mlir::ModuleOp module, llvm::TargetMachine &machine, CodeForm form);

/// Adds an exported constant that holds `text` and a zero byte.
mlir::LLVM::GlobalOp addTextGlobal(mlir::ModuleOp module, llvm::StringRef name,
                                   llvm::StringRef text);

} // namespace moe

#endif // MOE_CODEGEN_MACHINECODE_H
