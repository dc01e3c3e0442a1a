// A training step as one function, and its cuts into the functions that run.

#ifndef MOE_LIB_TRANSFORMS_TRAINING_STEP_H
#define MOE_LIB_TRANSFORMS_TRAINING_STEP_H

#include "moe/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

inline constexpr llvm::StringLiteral savedPrefix = "saved.";
inline constexpr llvm::StringLiteral forwardSuffix = "_forward";

/// What a later function may compute again rather than be given.
enum class Policy { None, Activation, Elementwise };

/// Reports a name that is not a policy's at `loc`.
mlir::FailureOr<Policy> parsePolicy(llvm::StringRef name, mlir::Location loc);

/// A function whose first arguments and results are the forward pass's. The
/// others are gradients. All have names.
struct Step {
  mlir::func::FuncOp function;
  unsigned inputs, outputs;
  bool defersWeights = false;
};

/// Splitting keeps only what results depend on. All ranks drop the same
/// collectives, but other effects would be lost.
inline bool canSplit(mlir::Operation &op) {
  return mlir::isMemoryEffectFree(&op) || isCollective(&op) ||
         op.hasTrait<mlir::OpTrait::IsTerminator>();
}

inline bool hasSeveralRanks(mlir::func::FuncOp function) {
  return getGrid(function->getParentOfType<mlir::ModuleOp>()).countRanks() > 1;
}

using OpSet = llvm::DenseSet<mlir::Operation *>;

/// The ops of a function's body that `values` are computed by, from `given` on.
OpSet findProducers(mlir::ValueRange values, mlir::ValueRange given = {});

/// Makes every 16-bit value that a backward pass could be given keep its
/// rounding, so that no policy changes a result.
void pinRoundings(const Step &step);

/// The fewest bytes of results of `early` ops that let the others give
/// `results`. With `pinnedOnly`, a 16-bit value needs a pinned rounding.
llvm::SmallVector<mlir::Value> chooseSaved(const OpSet &early,
                                           mlir::ValueRange results,
                                           Policy policy, bool pinnedOnly);

/// Replaces the step's function by those that users call.
mlir::LogicalResult split(const Step &step, Policy policy);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_TRAINING_STEP_H
