// How a matmul stage runs on a CPU, as plain numbers.
//
// Weights are cut into *vectors* of `lanes` columns. Packed, a vector is a run
// of *steps*, each one 32-bit word per column: one f32, or the two 16-bit
// weights of neighbouring depths. `lanes` steps make a *unit*, which is square.
// A *panel* is the two vectors that a microkernel multiplies at once: the same
// columns of two products, or neighbouring columns of one.
//
// An expert's rows are cut into *blocks* that fit the cache, and a block into
// *tiles* that fit the registers. A thread takes a block and a *strip* of
// panels at a time, and goes over them in *passes* of some units of depth.
// With `plus` it does so for each of the sum's two *terms* in turn.

#ifndef MOE_LIB_CODEGEN_CPU_MATMULPLAN_H
#define MOE_LIB_CODEGEN_CPU_MATMULPLAN_H

#include "moe/Codegen/Target.h"
#include "moe/Dialect/MoEOps.h"

namespace moe::cpu {

constexpr int64_t lineBytes = 64;

/// The instruction that multiplies.
enum class Engine {
  Fma,     ///< On f32, after widening.
  Bf16Dot, ///< AVX512-BF16, on pairs of bf16.
  Tiles    ///< AMX, on 16 rows of such pairs.
};

/// All that a microkernel depends on.
struct TileShape {
  Engine engine;
  mlir::Type lhs, weight; ///< `lhs` is the type that rows are packed in.
  int lanes;
  int rowQuantum; ///< A tile's height is a multiple of this...
  int maxQuanta;  ///< ...and at most this multiple.

  int64_t getWordDepth() const { return 32 / weight.getIntOrFloatBitWidth(); }
  int64_t getUnitDepth() const { return lanes * getWordDepth(); }
  int64_t getStepBytes() const { return int64_t(lanes) * 4; }
  int64_t getUnitBytes() const { return lanes * getStepBytes(); }
  int64_t getPanelUnitBytes() const { return 2 * getUnitBytes(); }
  /// The f32 sums that a panel has for one row.
  int64_t getPanelSums() const { return int64_t(lanes) * 2; }
};

TileShape chooseTile(mlir::Type lhs, mlir::Type weight, const Isa &isa);

/// The least L2 cache that a core with this instruction set has.
int64_t getCacheBytes(const Isa &isa);

struct MatmulPlan {
  MatmulPlan(MatmulStageOp op, const Isa &isa);

  int64_t getPackedBytes() const {
    return vectors * units * tile.getUnitBytes();
  }

  TileShape tile;
  Layout layout;
  int64_t experts, products, terms;
  int64_t depth, width; ///< Of one matrix of weights, as are the next three.
  int64_t units, vectors, panels;

  /// The most rows in a block and units in a pass. Together they keep the
  /// packed rows of a pass in L2.
  int64_t blockRows, passUnits;
  /// Whether a block's packed rows are kept whole for its next strip.
  bool keepsRows;
  /// The units between packed rows.
  int64_t rowPitchUnits;
  /// The most panels in a strip, and the most if its block is the tallest.
  int64_t maxStripPanels, tallStripPanels;
  /// The columns that the epilogue takes at once, and the panels that hold
  /// them. Strips are multiples of these.
  int64_t epilogueColumns, epiloguePanels;
  /// The most units of a panel of plain weights that are repacked at once.
  int64_t repackUnits;
  /// Plain [in, out] weights are fetched a whole pass ahead. This bounds its
  /// units times its panels.
  int64_t slabUnits;
  /// Groups with up to this many rows multiply plain weights where they lie,
  /// in another order of summation.
  int shortRows;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MATMULPLAN_H
