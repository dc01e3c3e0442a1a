// How a matmul stage runs on a GPU, as plain numbers.
//
// A block takes a tile of one expert's rows and `columns` columns of weights,
// `depth` of the sum at a time. Those are *raw* columns: with two products,
// each gives half of them, and the tile has half as many result columns.
//
// A router's product has too few columns to fill a GPU, and each of its sums is
// a long chain. So its depth is cut into *slices*, which are summed apart and
// then added in order. A thin tile sums all its slices at once, and the others
// one after another, which gives the same bits.

#ifndef MOE_LIB_CODEGEN_NVIDIA_MATMULPLAN_H
#define MOE_LIB_CODEGEN_NVIDIA_MATMULPLAN_H

#include "moe/Dialect/MoEOps.h"

namespace moe::nvidia {

struct TilePlan {
  int rows, columns, depth;
  /// The steps of `depth` that shared memory holds: one in use, the rest
  /// arriving.
  int stages;
  int threads = 128;
  /// The slices that a step spans. Each has an equal part of `depth` and of the
  /// threads.
  int slices = 1;
  /// For a sliced product: with more blocks than this for each multiprocessor,
  /// a taller tile is faster.
  int mostBlocks = 0;
};

struct MatmulPlan {
  explicit MatmulPlan(MatmulStageOp op);

  bool isSliced() const { return sliceDepth < depth; }

  mlir::Type lhs, weight;
  Layout layout;
  int64_t experts, products;
  /// The pairs of rows and weights, each of `depth`, that go into one sum.
  int64_t terms;
  int64_t depth, width;
  /// Otherwise f32 multiply-adds, so that f32 keeps all its bits.
  bool usesTensorCores;
  /// The two products are the even and odd columns of one [in, out] matrix, and
  /// are multiplied as that matrix.
  bool interleaved;
  int64_t sliceDepth;
  /// A kernel for each, tallest first. All sum in one order.
  llvm::SmallVector<TilePlan> tiles;

private:
  void planWhole();
  void planSlices();
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_MATMULPLAN_H
