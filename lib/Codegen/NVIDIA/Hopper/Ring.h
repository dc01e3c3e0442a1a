// Buffers in shared memory that some warps fill and others read, in turn.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_RING_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_RING_H

#include "Instructions.h"

namespace moe::nvidia::hopper {

/// Each thread keeps its own place in the ring. Whole warps make every call.
class Ring {
public:
  /// Takes two barriers for each stage, from `barriers` on.
  Ring(KernelBuilder &kb, Ptr buffers, int64_t stageBytes, int stages,
       Barrier barriers);

  /// For one thread, before a barrier of the block.
  void initialize(int fillingArrivals, int readingWarps) const;

  /// Waits until the next buffer has been read. `start` arrives on `full`.
  void fill(llvm::function_ref<void(Ptr buffer, Barrier full)> start) const;

  /// Waits until the next buffer is full, and gives its number.
  Val take() const;
  Ptr getBuffer(Val stage) const { return buffers + stage * stageBytes; }
  /// Says that this warp no longer reads a buffer.
  void release(Val stage) const;

  /// Passes buffers that other warps read. Before the next `take` they must
  /// have taken them, as a barrier tells only two laps apart.
  void skip(int64_t steps) const;

private:
  struct Place {
    Val stage, lap;
  };
  Place advance() const;

  KernelBuilder &kb;
  Ptr buffers;
  int64_t stageBytes;
  int stages;
  Barrier full, empty;
  /// Counts steps, and starts again after two laps.
  Ptr position;
};

/// Has two warpgroups take turns, starting with number 0.
class Turns {
public:
  /// Takes two barriers.
  Turns(KernelBuilder &kb, Barrier barriers);

  void initialize() const;
  void await(Val group) const;
  void pass(Val group) const;

private:
  KernelBuilder &kb;
  Barrier barriers;
  Ptr parity;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_RING_H
