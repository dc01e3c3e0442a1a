// Reverse mode: one sweep, which asks each op for its rule.

#ifndef MOE_TRANSFORMS_DIFFERENTIABLE_H
#define MOE_TRANSFORMS_DIFFERENTIABLE_H

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace moe {

/// The gradients of a block's values, as the terms that their readers add.
/// A term has its value's shape and any float type. Those of scalars are f32,
/// or f64 for f64.
class Adjoints {
public:
  /// `outer` holds the values that the block captures.
  explicit Adjoints(const Adjoints *outer = nullptr) : outer(outer) {}

  /// Requests the gradient of `value`.
  void activate(mlir::Value value) { active.insert(value); }
  /// Whether `value` is requested, or depends on one that is.
  bool isActive(mlir::Value value) const;
  /// Activates what `ops` compute from active values.
  void follow(llvm::ArrayRef<mlir::Operation *> ops);

  /// Adds a term, which is built only if `value` is active.
  void add(mlir::Value value, llvm::function_ref<mlir::Value()> term);
  /// Adds the gradient of a slice to that of its source.
  void addSlice(mlir::tensor::ExtractSliceOp slice, mlir::Value term);
  /// Sums the terms, or gives null if there is none. A tensor's sum has its
  /// type, or else `element`.
  mlir::Value get(mlir::OpBuilder &builder, mlir::Value value,
                  mlir::Type element = nullptr);

  /// Runs the rules of `ops`, last first, on the terms that their results have.
  mlir::LogicalResult propagate(mlir::OpBuilder &builder,
                                llvm::ArrayRef<mlir::Operation *> ops);

  /// For an op on dispatched rows whose dead rows nothing can see: their
  /// counts.
  llvm::DenseMap<mlir::Operation *, mlir::Value> hiddenDeadRows;

  struct SliceTerm {
    mlir::tensor::ExtractSliceOp slice;
    mlir::Value term;
  };

private:
  struct Terms {
    llvm::SmallVector<mlir::Value> whole;
    llvm::SmallVector<SliceTerm> slices;
  };

  const Adjoints *outer;
  llvm::DenseSet<mlir::Value> active;
  llvm::DenseMap<mlir::Value, Terms> terms;
};

/// Attaches the rules of the `moe` ops and of upstream's.
void registerDifferentiationRules(mlir::DialectRegistry &registry);

} // namespace moe

#include "moe/Transforms/Differentiable.h.inc"

#endif // MOE_TRANSFORMS_DIFFERENTIABLE_H
