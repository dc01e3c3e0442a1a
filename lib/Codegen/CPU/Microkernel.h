// The innermost loops of a matmul on a CPU.

#ifndef MOE_LIB_CODEGEN_CPU_MICROKERNEL_H
#define MOE_LIB_CODEGEN_CPU_MICROKERNEL_H

#include "../KernelBuilder.h"
#include "MatmulPlan.h"

namespace moe::cpu {

/// The weights to fetch into L2 while a microkernel runs: a line from each
/// address for every step. They advance by `stepBytes` within a unit, and each
/// unit starts `unitBytes` after the last.
struct Prefetch {
  std::array<Ptr, 2> from;
  Val stepBytes, unitBytes;
};

/// One tile times one panel, over some units of depth.
struct TileProduct {
  Val quanta;                 ///< The tile's height.
  Ptr rows;                   ///< [unit][row][depth within the unit].
  std::array<Ptr, 2> weights; ///< Packed.
  Val units;
  Ptr sums;    ///< [row][panel sums], f32.
  Val isFirst; ///< Whether the sums start at zero.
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

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MICROKERNEL_H
