// Brings a stage's weights to the microkernel, from packed or plain arguments.

#ifndef MOE_LIB_CODEGEN_CPU_WEIGHTREADER_H
#define MOE_LIB_CODEGEN_CPU_WEIGHTREADER_H

#include "../Kernel.h"
#include "Microkernel.h"
#include "PackWeights.h"
#include "PackedArguments.h"

namespace moe::cpu {

/// Neighbouring panels of one expert.
struct Strip {
  Val expert, firstPanel, panels;
};

/// Some units of a strip, and the strip that the thread expects to take next.
struct DepthPass {
  Strip strip, nextStrip;
  Val firstUnit, units;
};

/// A panel's packed weights for one pass, and what to fetch meanwhile. The
/// first `fetchingTiles` tiles each go on where the last one stopped.
struct PanelSource {
  std::array<Ptr, 2> weights;
  Prefetch prefetch;
  Val fetchingTiles;
};

class WeightReader {
public:
  /// `repacked` is the thread's memory for `plan.repackUnits`.
  WeightReader(Kernel &kernel, MatmulStageOp op, const MatmulPlan &plan,
               const PackedArguments &packing, Ptr repacked);

  /// Whether this call's weights are packed.
  Val isPacked() const { return packed; }

  Val getPassUnits(const Strip &strip, Val rows) const;
  void beginPass(const DepthPass &pass);
  /// Readies panel `i` of the pass for a block of `tiles` tiles.
  PanelSource readPanel(const DepthPass &pass, Val i, Val tiles);

  /// Where a pass over one panel starts.
  struct Chunk {
    Val expert, panel, unit;
  };
  static Chunk getChunk(const DepthPass &pass, Val i);
  Chunk getNextChunk(const DepthPass &pass, Val i) const;

  /// The plain weights of column `lane` of vector `v`, or of the last column.
  Ptr getPlainColumn(const Chunk &chunk, int v, Val lane);

  int getProduct(int v) const { return plan.products == 2 ? v : 0; }
  Val getVector(Val panel, int v) const;
  PlainMatrix getMatrix(Val expert, int product);

private:
  Ptr getPacked(const Chunk &chunk, int v);
  void repack(const Chunk &chunk, Val panels, Val units);
  std::array<Ptr, 2> getRepacked(Val i, Val units) const;
  PanelSource readPacked(const DepthPass &pass, Val i, Val tiles);
  PanelSource readOutIn(const DepthPass &pass, Val i, Val tiles);
  PanelSource readInOut(const DepthPass &pass, Val i);

  Kernel &kernel;
  MatmulStageOp op;
  const MatmulPlan &plan;
  const TileShape &tile;
  llvm::SmallVector<PackedArguments::Place> places;
  Ptr repacked;
  Val packed = 0;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_WEIGHTREADER_H
