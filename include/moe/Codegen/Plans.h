// Shows the choices that code generation makes for a fused function.

#ifndef MOE_CODEGEN_PLANS_H
#define MOE_CODEGEN_PLANS_H

#include "moe/Codegen/Target.h"
#include "moe/Codegen/Tuning.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

/// Prints each matmul stage and its plans, for a CUDA target.
mlir::LogicalResult printPlans(mlir::func::FuncOp function,
                               const Target &target, const Tuning &tuning,
                               llvm::raw_ostream &stream);

/// `argumentRows` has each argument's rows, and then the receive bound if the
/// function uses one.
std::vector<Candidates> listPlans(mlir::func::FuncOp function,
                                  const Target &target,
                                  llvm::ArrayRef<int64_t> argumentRows);

} // namespace moe

#endif // MOE_CODEGEN_PLANS_H
