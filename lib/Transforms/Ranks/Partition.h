// The steps of `--moe-partition`, on one normalised function.

#ifndef MOE_LIB_TRANSFORMS_RANKS_PARTITION_H
#define MOE_LIB_TRANSFORMS_RANKS_PARTITION_H

#include "Dimension.h"
#include "moe/Transforms/Passes.h"

namespace moe {

//===----------------------------------------------------------------------===//
// What differs between the shards of a batch.
//===----------------------------------------------------------------------===//

Dimension findTokens(mlir::func::FuncOp function);

/// Gives each argument and result a placement that cuts no axis.
mlir::LogicalResult placeTensors(mlir::func::FuncOp function, GridAttr grid);

/// The arguments that are placed as tokens or seeds, and all that they reach.
llvm::DenseSet<mlir::Value> findShardValues(mlir::func::FuncOp function);

//===----------------------------------------------------------------------===//
// Sections.
//===----------------------------------------------------------------------===//

/// The ops from a route's gathers through its experts to its combines.
struct Section {
  RouteOp route;
  Dimension rows;
  /// In the function's order.
  llvm::SetVector<mlir::Operation *> ops;
};
using Sections = llvm::SmallVector<Section, 1>;

/// Reports whatever keeps a section from running on other ranks.
mlir::FailureOr<Sections> findSections(mlir::func::FuncOp function);

bool isInSection(mlir::Operation *op, llvm::ArrayRef<Section> sections);

/// Leaves each of `ranks` ranks the weights of its own experts.
mlir::LogicalResult spreadExperts(mlir::func::FuncOp function,
                                  llvm::ArrayRef<Section> sections,
                                  int64_t ranks);

/// The ranks that hold a section's experts, `stride` apart. They form `owners`
/// runs, and each rank of a run has one of the `slices` of the same experts.
struct Destinations {
  int64_t owners, slices, stride;
  /// The hint for the route there.
  int64_t sparsity;
  /// 0 for a ragged exchange.
  int64_t fixedTokens;
};

/// Puts exchanges around a section, which then works on received tokens.
mlir::LogicalResult moveSection(const Section &section, Destinations to);

//===----------------------------------------------------------------------===//
// Tensor parallelism.
//===----------------------------------------------------------------------===//

/// Rows times a matrix, or times each expert's.
struct Product {
  mlir::Value rows, weights;
  Layout layout;
};
std::optional<Product> matchProduct(mlir::Operation *op);

/// The hidden widths of a function's MLPs. No tensor has two.
struct Widths {
  llvm::SmallVector<Dimension, 2> dimensions;

  bool contains(mlir::Value tensor) const;
  /// Whether `op` reads or makes a tensor that has one of them.
  bool touches(mlir::Operation *op) const;
  /// Whether `op` is a product that sums over one of them.
  bool isSummedBy(mlir::Operation *op) const;
};

/// The widths that can be cut into `slices`, with one for each section. Those
/// of dense MLPs are among them only `withDense`.
mlir::FailureOr<Widths> chooseWidths(mlir::func::FuncOp function,
                                     llvm::ArrayRef<Section> sections,
                                     int64_t slices, bool withDense);

/// Makes each dense product start from zeros, and adds its init afterwards.
void separateInits(mlir::func::FuncOp function);

/// Rewrites the dense MLPs among `widths` as sections with one expert.
void routeDenseMLPs(mlir::func::FuncOp function, const Widths &widths,
                    llvm::ArrayRef<Section> sections);

/// The op of `section` that would need the whole of a sum over `widths`, or
/// null.
mlir::Operation *findNonlinearOp(const Section &section, const Widths &widths);

/// Cuts `widths`, and makes the slices' sums and gradients add up.
mlir::LogicalResult cutWidths(mlir::func::FuncOp function, const Widths &widths,
                              llvm::ArrayRef<Section> sections, GridAttr grid);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_RANKS_PARTITION_H
