// The arguments of a function that can be packed ahead of time: those that only
// matmul stages read, as weights.

#ifndef MOE_LIB_CODEGEN_CPU_PACKEDARGUMENTS_H
#define MOE_LIB_CODEGEN_CPU_PACKEDARGUMENTS_H

#include "../Host.h"
#include "MatmulPlan.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace moe::cpu {

class PackedArguments {
public:
  PackedArguments() = default;
  PackedArguments(mlir::func::FuncOp function, const Isa &isa);

  /// A product's place in its packed argument.
  struct Place {
    mlir::BlockArgument argument;
    int64_t offset, matrixBytes;
  };
  std::optional<Place> find(MatmulStageOp op, mlir::Value weights) const;
  /// 1 if the weights of a stage are packed in this call, and otherwise 0.
  Val isPacked(Host &host, MatmulStageOp op) const;

  /// For each argument, the size of one packed matrix, or 0.
  llvm::ArrayRef<int64_t> getMatrixBytes() const { return matrixBytes; }

  /// Defines the `MoeAbiPack` of each argument, named `prefix` and its number.
  void defineEntryPoints(mlir::ModuleOp module, llvm::StringRef prefix) const;

private:
  struct Part {
    mlir::Value weights;
    MatmulPlan plan;
    mlir::BlockArgument argument;
    int64_t offset;
  };
  llvm::SmallVector<Part, 0> parts;
  llvm::SmallVector<int64_t> matrixBytes;
  llvm::SmallPtrSet<mlir::Operation *, 8> stages;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_PACKEDARGUMENTS_H
