// Tensors that need no kernel: slices, reshapes and constants.

#ifndef MOE_TRANSFORMS_VIEWS_H
#define MOE_TRANSFORMS_VIEWS_H

#include "mlir/IR/BuiltinAttributeInterfaces.h"
#include "mlir/IR/Value.h"

namespace moe {

/// Where a tensor's elements lie in a dense `root`, counted in elements.
struct StridedView {
  mlir::Value root;
  int64_t offset = 0;
  llvm::SmallVector<int64_t> strides;
  /// Whether row r of the view lies in row r of the root, for every row.
  bool keepsRows = true;
};

/// Whether `op` is a slice, a reshape or a cast of its first operand.
bool isViewOp(mlir::Operation *op);

/// The tensor under all the view ops that lead to `tensor`.
mlir::Value getViewRoot(mlir::Value tensor);

/// Folds those view ops into strides, where that is possible.
std::optional<StridedView> resolveView(mlir::Value tensor);

/// The one value of a constant fill or splat, or zero for `tensor.empty`. Null
/// for any other tensor.
mlir::TypedAttr getSplatValue(mlir::Value tensor);

/// Whether that value is a float zero.
bool isZeros(mlir::Value tensor);

} // namespace moe

#endif // MOE_TRANSFORMS_VIEWS_H
