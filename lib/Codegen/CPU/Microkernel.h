// The innermost loops of a matmul on a CPU.

#ifndef MOE_LIB_CODEGEN_CPU_MICROKERNEL_H
#define MOE_LIB_CODEGEN_CPU_MICROKERNEL_H

#include "../KernelBuilder.h"
#include "MatmulPlan.h"

namespace moe::cpu {

/// The weights to fetch into L2 while a microkernel runs: a line from each
/// address for every step. They advance by `stepBytes` within a unit. Units
/// start `unitBytes` apart within a run, and runs `runBytes` apart.
struct Prefetch {
  std::array<Ptr, 2> from;
  Val stepBytes = 0, unitBytes = 0;
  Val runUnits = INT32_MAX, runBytes = 0;
  /// The units that earlier calls have fetched.
  Val firstUnit = 0;

  auto getFields() {
    return std::array{&from[0].address, &from[1].address, &stepBytes,
                      &unitBytes,       &runUnits,        &runBytes,
                      &firstUnit};
  }
};

/// A block's rows, cut into tiles of nearly equal height.
struct Tiling {
  Tiling(const TileShape &shape, Val rows)
      : quantum(shape.rowQuantum), quanta(ceilDiv(rows, quantum)),
        tiles(ceilDiv(quanta, shape.maxQuanta)), least(quanta / tiles),
        taller(quanta % tiles) {}

  Val getQuanta(Val tile) const { return least + select(tile < taller, 1, 0); }
  Val getHeight(Val tile) const { return getQuanta(tile) * quantum; }
  Val getFirstRow(Val tile) const {
    return (tile * least + min(tile, taller)) * quantum;
  }
  Val getPaddedRows() const { return quanta * quantum; }

  int quantum;
  Val quanta, tiles, least, taller;
};

/// One tile times one panel, over some steps of depth.
struct TileProduct {
  Val quanta;                 ///< The tile's height.
  Ptr rows;                   ///< [unit][row][depth within the unit].
  Val unitRows;               ///< The rows from one unit of `rows` to the next.
  std::array<Ptr, 2> weights; ///< Packed.
  Val steps;                  ///< The rest of the last unit must be zeros.
  Ptr sums;                   ///< [row][panel sums], f32.
  Val isFirst;                ///< Whether the sums start at zero.
  Prefetch prefetch;
};

/// Calls the microkernel for `shape`, which a module defines once.
void multiplyTile(KernelBuilder &kb, const TileShape &shape,
                  const TileProduct &product);

/// Brackets the microkernel calls of a thread.
void withEngine(KernelBuilder &kb, const TileShape &shape,
                llvm::function_ref<void()> body);

/// `sums` plus the products of the bf16 pairs in each lane's word.
Val dotPairs(Val sums, Val a, Val b);

void prefetchLine(Ptr address);
/// Fetches a line for each line's worth of `count` elements.
void prefetchElements(Ptr first, int64_t count);

/// Stores whole, aligned lines past the caches. A fence must follow.
void streamLines(Ptr to, Val values);

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MICROKERNEL_H
