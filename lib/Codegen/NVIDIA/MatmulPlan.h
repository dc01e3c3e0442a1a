// How a matmul stage runs on a GPU, as plain numbers.
//
// A block takes a tile of one expert's rows and `columns` columns of weights,
// `depth` of the sum at a time. Those are *raw* columns: with two products,
// each gives half of them, and the tile has half as many result columns.

#ifndef MOE_LIB_CODEGEN_NVIDIA_MATMULPLAN_H
#define MOE_LIB_CODEGEN_NVIDIA_MATMULPLAN_H

#include "moe/Dialect/MoEOps.h"

namespace moe::nvidia {

struct TilePlan {
  static constexpr int threads = 128;
  int rows, columns, depth;
  /// The steps of `depth` that shared memory holds: one in use, the rest
  /// arriving.
  int stages;
};

struct MatmulPlan {
  explicit MatmulPlan(MatmulStageOp op);

  mlir::Type lhs, weight;
  Layout layout;
  int64_t experts, products, depth, width;
  /// Otherwise f32 multiply-adds, so that f32 keeps all its bits.
  bool usesTensorCores;
  /// The two products are the even and odd columns of one [in, out] matrix, and
  /// are multiplied as that matrix.
  bool interleaved;
  /// A kernel for each, tallest first. All sum in the order of depth.
  llvm::SmallVector<TilePlan> tiles;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_MATMULPLAN_H
