// Takes one function of a module through the reference lowering to LLVM.

#ifndef MOE_LIB_REFERENCE_LOWER_H
#define MOE_LIB_REFERENCE_LOWER_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace moe {

/// A decomposed copy of one function, which calls no other.
struct Program {
  mlir::OwningOpRef<mlir::ModuleOp> module;
  mlir::func::FuncOp function;
};

llvm::Expected<Program> extractProgram(mlir::ModuleOp module,
                                       llvm::StringRef function);

/// The name that lowering gives the function, so that it hides no libm name.
inline constexpr llvm::StringLiteral entryName = "moe_reference";

/// Leaves the LLVM dialect, with upstream's memref descriptors for tensors and
/// its generic allocation functions. The entry gains a last result, an i64: 0,
/// or n after the fault that the nth of the returned messages describes.
llvm::Expected<std::vector<std::string>> lowerToLLVM(Program &program);

} // namespace moe

#endif // MOE_LIB_REFERENCE_LOWER_H
