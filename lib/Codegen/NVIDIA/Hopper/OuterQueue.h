// Hands an outer product's tiles to persistent blocks.
//
// A tile takes as long as its group is, so no fixed rotation is fair. Instead
// the longest groups come first, and a block that is ready claims the next tile
// from a counter. Which block has a tile does not change its sums.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_OUTERQUEUE_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_OUTERQUEUE_H

#include "../OuterPlan.h"
#include "Ring.h"

namespace moe::nvidia::hopper {

class OuterQueue {
public:
  /// `memory` is this many bytes of the block's shared memory.
  static int64_t getBytes(const OuterPlan &plan);
  OuterQueue(Kernel &kernel, const OuterPlan &plan, Val parts, Ptr memory);

  /// Enqueues what must precede the kernel.
  static void reset(Host &host);

  /// For the whole block, once earlier kernels have ended. It includes a
  /// barrier of the block.
  void start() const;

  /// Every warp visits each of its block's tiles. One of them `claims` the next
  /// when it is through with the last.
  void forEach(Val claims,
               llvm::function_ref<void(const OuterTile &)> visit) const;

private:
  Ring makeRing() const;
  Val countRows(Val expert) const;
  void sortGroups() const;
  RowTile findGroupAt(Val place) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const OuterPlan &plan;
  Val parts;
  Ptr memory;
  /// The first has one more entry at its end.
  Ptr firstRowOfGroup, sortedExperts;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_OUTERQUEUE_H
