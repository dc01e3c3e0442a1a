// Row counts, in terms of a function's arguments.

#ifndef MOE_TRANSFORMS_EXTENT_H
#define MOE_TRANSFORMS_EXTENT_H

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

/// `times` the first size of a function's argument, `times` the call's receive
/// bound, or just `times`.
struct Extent {
  static constexpr int64_t noArgument = -1, receiveBound = -2;
  int64_t argument = noArgument;
  int64_t times = 1;

  bool isStatic() const { return argument == noArgument; }
  bool isReceived() const { return argument == receiveBound; }
  bool operator==(const Extent &) const = default;
};

/// The first size of `tensor`, which is 1 at rank 0, if it has such a form.
std::optional<Extent> getRows(mlir::Value tensor);

/// A tensor or an index with the rows that an exchange has on its source, or
/// null if it only goes back and states no size.
mlir::Value findSentRows(AllToAllOp op);

/// The bytes in one row of a dense tensor. An i1 takes a byte.
int64_t getRowBytes(mlir::RankedTensorType type);

using ExtentPair = std::pair<Extent, Extent>;

/// The sizes that must agree when `function` is called, as
/// `--moe-record-sizes` left them.
llvm::SmallVector<ExtentPair> getEqualExtents(mlir::func::FuncOp function);
void setEqualExtents(mlir::func::FuncOp function,
                     llvm::ArrayRef<ExtentPair> pairs);

/// Whether two tensors are known to have as many rows as each other, at least
/// once the recorded sizes have been checked.
bool haveSameRows(mlir::Value a, mlir::Value b);

/// Adds a pattern that makes `tensor.dim` read an argument, so that it does not
/// keep an intermediate tensor alive.
void populateResolveDimPatterns(mlir::RewritePatternSet &patterns);

} // namespace moe

#endif // MOE_TRANSFORMS_EXTENT_H
