// Brings a stage's weights to the microkernel, from packed or plain arguments.

#ifndef MOE_LIB_CODEGEN_CPU_WEIGHTREADER_H
#define MOE_LIB_CODEGEN_CPU_WEIGHTREADER_H

#include "../Kernel.h"
#include "Microkernel.h"
#include "PackWeights.h"
#include "PackedArguments.h"

namespace moe::cpu {

/// Neighbouring panels of one expert, in one term of the sum.
struct Strip {
  Val expert, firstPanel, panels;
  int term = 0;
};

/// Some units of a strip, and the strip that the thread expects to take next.
struct DepthPass {
  Strip strip, nextStrip;
  Val firstUnit, units;
};

/// A panel's packed weights for one pass, and what to fetch meanwhile. Each
/// tile goes on fetching where the last one stopped.
struct PanelSource {
  std::array<Ptr, 2> weights;
  Prefetch prefetch;

  llvm::SmallVector<Val *> getFields() {
    llvm::SmallVector<Val *> fields{&weights[0].address, &weights[1].address};
    llvm::append_range(fields, prefetch.getFields());
    return fields;
  }
};

class WeightReader {
public:
  /// `repacked` is the thread's memory for `plan.repackUnits` of a panel.
  WeightReader(Kernel &kernel, MatmulStageOp op, const MatmulPlan &plan,
               const PackedArguments &packing, Ptr repacked);

  /// Whether this call's weights are packed.
  Val isPacked() const { return packed; }

  Val getPassUnits(const Strip &strip, Val rows) const;
  /// Readies panel `i` of the pass for a block of `tiles` tiles.
  PanelSource readPanel(const DepthPass &pass, Val i, Val tiles);

  /// Where a pass over one panel starts.
  struct Chunk {
    Val expert, term, panel, unit;
  };
  static Chunk getChunk(const DepthPass &pass, Val i);
  Chunk getNextChunk(const DepthPass &pass, Val i) const;

  /// The plain weights of column `lane` of vector `v`, or of the last column.
  Ptr getPlainColumn(const Chunk &chunk, int v, Val lane);

  Val getVector(Val panel, int v) const;
  /// The matrix of vector `v`. Its strides are exact only for a constant term.
  PlainMatrix getMatrix(const Chunk &chunk, int v);

private:
  int64_t getOperand(int64_t term, int v) const {
    return plan.products == 2 ? v : term;
  }
  /// Applies `locate` to the operand of the stage that vector `v` lies in.
  Ptr inOperand(const Chunk &chunk, int v,
                llvm::function_ref<Ptr(int64_t)> locate);
  Ptr getPacked(const Chunk &chunk, int v);
  std::array<Ptr, 2> repack(const Chunk &chunk, Val units);
  PanelSource readPacked(const DepthPass &pass, Val i, Val tiles);
  Prefetch fetchOutIn(const DepthPass &pass, Val i, Val tiles);
  Prefetch fetchInOut(const DepthPass &pass, Val i, Val tiles);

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
