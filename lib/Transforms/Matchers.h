// Recognises the generics that passes treat specially.

#ifndef MOE_LIB_TRANSFORMS_MATCHERS_H
#define MOE_LIB_TRANSFORMS_MATCHERS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace moe {

inline bool isNarrow(mlir::Type type) {
  return llvm::isa<mlir::BFloat16Type, mlir::Float16Type>(type);
}

/// Whether the elements of `value` have a type that products take.
bool isStageFloat(mlir::Value value);

/// The scalar that `value` is an exact conversion of, or else itself.
mlir::Value skipWidening(mlir::Value value);

/// Whether the body of `op` is only arithmetic on its arguments.
bool hasPlainBody(mlir::linalg::GenericOp op);

/// A generic that adds the products of two matrices to a third, in f32.
struct Contraction {
  /// Whether `input` is indexed by these loops.
  bool reads(unsigned input, mlir::AffineExpr first,
             mlir::AffineExpr second) const;

  mlir::linalg::GenericOp op;
  mlir::AffineExpr row, column, depth;
};
std::optional<Contraction> matchContraction(mlir::Operation *op);

/// A and B, if `op` is a contraction AᵀB of matrices with static widths.
std::optional<std::array<mlir::Value, 2>>
matchOuterProduct(mlir::Operation *op);

/// A tensor that is another one, perhaps of another float type.
struct Copy {
  mlir::Value source;
  bool transposed; ///< The last two axes are swapped.
  bool isExact;    ///< Nothing is rounded.
};
std::optional<Copy> matchCopy(mlir::Value tensor);

/// If `op` is a sum of its inputs, each times a constant, those constants.
std::optional<llvm::SmallVector<double>>
matchLinear(mlir::linalg::GenericOp op);

/// Whether `op` adds two tensors, and perhaps converts the sum.
bool isSumOfTwo(mlir::linalg::GenericOp op);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_MATCHERS_H
