// Copies an outer product's operands to shared memory, a step at a time.

#ifndef MOE_LIB_CODEGEN_NVIDIA_FACTORCOPY_H
#define MOE_LIB_CODEGEN_NVIDIA_FACTORCOPY_H

#include "OuterPlan.h"
#include "SharedTile.h"

namespace moe::nvidia {

/// One operand of one tile. Terms past the tile's last become zeros.
class FactorCopy {
public:
  /// Each step fills tiles of `slabColumns` that lie one after another. The
  /// block's first `threads` do so.
  FactorCopy(Kernel &kernel, const OuterPlan &plan, Side side,
             const OuterTile &tile, int slabColumns, int threads);

  /// Starts the copies. A gathered operand takes every step, in order.
  void start(Ptr to, Val step) const;

private:
  void lookUp(Val step) const;

  Kernel &kernel;
  const OuterPlan &plan;
  Side side;
  OuterTile tile;
  int slabColumns;
  TensorRef factor;
  TileCopy copy;
  /// This thread's entries of `sources`, which it reads a step early so as not
  /// to wait for them.
  llvm::SmallVector<Ptr> nextSources;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_FACTORCOPY_H
