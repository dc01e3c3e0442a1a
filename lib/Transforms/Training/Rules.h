// What the rules of differentiation share.

#ifndef MOE_LIB_TRANSFORMS_TRAINING_RULES_H
#define MOE_LIB_TRANSFORMS_TRAINING_RULES_H

#include "../Generics.h"
#include "moe/Transforms/Differentiable.h"
#include "moe/Transforms/Passes.h"

namespace moe {

template <typename Op>
using Rule = mlir::LogicalResult (*)(GenericBuilder &, Op, Adjoints &);

template <typename Op, Rule<Op> Apply>
struct RuleModel
    : DifferentiableOpInterface::ExternalModel<RuleModel<Op, Apply>, Op> {
  mlir::LogicalResult differentiate(mlir::Operation *op,
                                    mlir::OpBuilder &builder,
                                    Adjoints &adjoints) const {
    GenericBuilder b(op->getLoc(), builder);
    return Apply(b, llvm::cast<Op>(op), adjoints);
  }
};

template <typename Op, Rule<Op> Apply>
void attachRule(mlir::MLIRContext &context) {
  Op::template attachInterface<RuleModel<Op, Apply>>(context);
}

void attachScalarRules(mlir::MLIRContext &context);
void attachGenericRule(mlir::MLIRContext &context);
void attachViewRules(mlir::MLIRContext &context);
void attachMoERules(mlir::MLIRContext &context);

/// The type in which gradients of the float `element` are computed.
inline mlir::Type getWideType(mlir::Type element) {
  return element.isF64() ? element
                         : mlir::Float32Type::get(element.getContext());
}

inline mlir::Value widenScalar(GenericBuilder &b, mlir::Value scalar) {
  return b.convert(scalar, getWideType(scalar.getType()));
}

/// The ops of `block`, but for its terminator.
inline llvm::SmallVector<mlir::Operation *> listOps(mlir::Block &block) {
  return llvm::to_vector(llvm::make_pointer_range(block.without_terminator()));
}

/// `tensor` with elements of another float type.
mlir::Value convertTensor(GenericBuilder &b, mlir::Value tensor,
                          mlir::Type element);

/// [rows of `like`, `width`], all ones.
mlir::Value buildOnes(GenericBuilder &b, mlir::Value like, int64_t width,
                      mlir::Type element);

/// The adjoint of a combine: a tensor like `rows`, each the sum of the tokens
/// of `x` whose `slots` name it, times their optional `weights`.
mlir::Value spreadToRows(GenericBuilder &b, mlir::Value x, mlir::Value slots,
                         mlir::Value weights, mlir::Value rows);

/// Turns the gradients of slices of one tensor into terms of its own shape.
llvm::SmallVector<mlir::Value>
assembleSlices(GenericBuilder &b, llvm::ArrayRef<Adjoints::SliceTerm> terms);

/// Moves the routes' weights about in the gradients that `ops` compute, so that
/// no expert's output is read and no gathered rows are stored.
void moveRouteWeights(llvm::ArrayRef<mlir::Operation *> ops);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_TRAINING_RULES_H
