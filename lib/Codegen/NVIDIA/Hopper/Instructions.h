// The PTX instructions of sm_90a, with their operands' layouts.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_INSTRUCTIONS_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_INSTRUCTIONS_H

#include "../Instructions.h"

namespace moe::nvidia::hopper {

/// Runs `body` on one thread of the warp, always the same.
void onLeader(KernelBuilder &kb, llvm::function_ref<void()> body);
/// A barrier for the four warps of warpgroup `group`.
void synchronizeWarpgroup(KernelBuilder &kb, Val group);
/// Trades registers with the block's other warpgroups. Threads have `from`.
void setRegisters(KernelBuilder &kb, int from, int to);

/// An mbarrier. Its phase ends when all arrivals and announced bytes have come.
struct Barrier {
  static constexpr int bytes = 8;

  Barrier operator+(Val barriers) const {
    return {state.plusBytes(barriers * bytes)};
  }
  void initialize(int arrivals) const;
  void arrive() const;
  void arriveExpecting(Val copiedBytes) const;
  /// Arrives once this thread's `copyAsync` calls have landed.
  void arriveAfterCopies() const;
  /// Waits until a phase of this parity is the last to have ended. A new
  /// barrier is as if an odd one had.
  void await(Val parity) const;

  Ptr state;
};

/// Copies of boxes and wgmma reach memory by another path than plain accesses
/// do. These order the two paths, for shared or for global memory.
void fenceSharedProxy(KernelBuilder &kb);
void fenceGlobalProxy(KernelBuilder &kb);

/// The corner of a box in a `TensorMap`.
struct Corner {
  Val column, row, matrix;
};

void prefetchMap(Val map);
/// A cache policy for data that is not read again.
Val createStreamingPolicy(KernelBuilder &kb);
/// Starts to copy a box. All its bytes count on `done`, even past an edge.
void loadBox(Ptr to, Val map, const Corner &corner, Barrier done,
             std::optional<Val> policy = std::nullopt);
void storeBox(Val map, const Corner &corner, Ptr from);
/// Closes a group of this thread's `storeBox` calls.
void commitStores(KernelBuilder &kb);
/// Waits until all but `pending` groups have read their shared memory.
void awaitStoreSources(KernelBuilder &kb, int pending);
/// Waits until all groups have written global memory.
void awaitStores(KernelBuilder &kb);

/// The inverse of `loadMatrices`, not transposed.
void storeMatrices(Ptr row, llvm::ArrayRef<Val> words);

/// 64 of the depth of a matrix, in swizzled rows of 128 bytes at a multiple of
/// 1024. Either each row is one row or column of the product, or, if
/// `transposed`, it is a square of 64 depths for each 64 of those.
struct Slab {
  Ptr data;
  bool transposed = false;
};

/// A warpgroup starts `sums` += a·bᵀ, for `a` [64, 64] and `b` [N, 64]. Of a
/// thread's N / 2 sums, number i is row 16 warp + lane / 4 + 8 (i / 2 % 2) and
/// column 8 (i / 4) + 2 (lane % 4) + i % 2. It takes the first `depths`,
/// a multiple of 16.
Vals multiplySlabs(const Slab &a, const Slab &b, llvm::ArrayRef<Val> sums,
                   int depths = 64);
/// Precedes `multiplySlabs` on sums that other instructions have touched. LLVM
/// does not know that these calls touch the sums, so `pin` them round a run.
void beginProducts(KernelBuilder &kb);
void commitProducts(KernelBuilder &kb);
/// Waits until at most `pending` groups of products are in flight.
void awaitProducts(KernelBuilder &kb, int pending);

/// Adds 1, and publishes to the GPU the writes that came before.
void releaseIncrement(Ptr counter);
/// Waits until `counter` holds `value`, and sees what was published with it.
void acquireWhenEqual(Ptr counter, Val value);
/// Drops a line of 128 bytes from L2 without writing it to memory.
void discardLine(Ptr line);
/// Keeps later loads from finding lines in L1 that are older than this.
void fenceGpu(KernelBuilder &kb);

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_INSTRUCTIONS_H
