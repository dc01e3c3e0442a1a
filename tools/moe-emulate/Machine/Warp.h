// A warp: its registers, its diverged lanes, and what it has synchronised with.

#ifndef MOE_EMULATE_MACHINE_WARP_H
#define MOE_EMULATE_MACHINE_WARP_H

#include "Error.h"
#include "Machine/AsyncCopies.h"
#include "Machine/WarpOrder.h"
#include "Machine/WgmmaRegisters.h"

#include <array>
#include <bit>
#include <memory>

namespace moe::emulator {

class Block;
class MemoryBarrier;

template <typename T>
using Lanes = std::array<T, warpSize>;
inline constexpr unsigned maxWarps = 32;

template <typename Visit>
void forEachLane(LaneMask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1)
    visit(unsigned(std::countr_zero(lanes)));
}

/// Lanes that have diverged are kept as paths. The path earliest in the code
/// runs first, and paths that meet merge.
class Warp {
public:
  /// What `barrier` holds while the warp waits for the rest of its warpgroup.
  static constexpr unsigned warpgroupBarrier = ~0u;

  Warp(Block &block, unsigned index);

  /// Prepares for a new block.
  void start();
  /// Runs for up to `budget` instructions. Returns false if none could run.
  bool run(unsigned budget);
  /// Says what a warp that cannot run is waiting for.
  std::string describeWait() const;
  uint32_t getLine() const { return current->line; }

  // Registers.
  Lanes<uint32_t> &low(Register r) { return slots[r.slot].lanes; }
  Lanes<uint32_t> &high(Register r) { return slots[r.slot + 1].lanes; }
  uint64_t get(Register r, unsigned lane) {
    return low(r)[lane] | (r.isWide ? uint64_t(high(r)[lane]) << 32 : 0);
  }
  void set(Register r, unsigned lane, uint64_t value) {
    low(r)[lane] = value;
    if (r.isWide)
      high(r)[lane] = value >> 32;
  }
  /// The lanes in which a predicate register is true.
  LaneMask test(Register r, bool negate);

  // Control flow, for `lanes` of the running path.
  void branch(LaneMask lanes, uint32_t target);
  void exit(LaneMask lanes);
  /// Returns whether all live `members` are at this instruction. If not,
  /// `lanes` wait, and run it again later.
  bool converge(LaneMask lanes, LaneMask members);
  /// The same, but members may be at other instructions of this kind, which
  /// they then step over.
  bool meet(LaneMask lanes, LaneMask members);
  /// Stops the warp until its block releases the barrier.
  void sleep(unsigned barrierId);
  /// Lets everything else run first, as `lanes` have polled in vain. With
  /// `repeats`, they will then run this instruction again.
  void spin(LaneMask lanes, bool repeats = false);
  /// Spins if this instruction found the same as last time.
  void poll(LaneMask lanes, uint64_t digest);

  // Memory, for the current lane.
  Access makeAccess(Access::Kind kind) const {
    return {order.clock,  1u << lane, getLine(),
            Agent(index), kind,       uint8_t(index)};
  }
  const std::byte *load(Space space, uint64_t address, unsigned size);
  void store(Space space, uint64_t address, unsigned size,
             const std::byte *value);
  std::byte *accessStrongly(Access::Kind kind, Space space, uint64_t address,
                            unsigned size);
  std::byte *accessUnshared(Access::Kind kind, Space space, uint64_t address,
                            unsigned size);

  Block &block;
  const unsigned index;
  unsigned lane = 0; // The lane that accesses memory, and that a fault names.
  LaneMask live = 0, triggered = 0;
  const Instruction *current = nullptr;
  std::optional<unsigned> barrier;
  const MemoryBarrier *awaited = nullptr; // By the last spin, if any.
  WarpOrder order;
  std::vector<AsyncCopy> copies;
  Lanes<uint32_t> committedGroups{};
  std::map<unsigned, BulkStores> bulkStores; // By lane.
  std::optional<WgmmaRegisters> wgmmaRegisters;
  unsigned registerCount = 0; // For setmaxnreg.

private:
  struct Path {
    uint32_t pc;
    LaneMask lanes;
  };
  struct alignas(64) SlotValue {
    Lanes<uint32_t> lanes;
  };

  static void addPath(std::vector<Path> &paths, Path path);
  void leave(LaneMask lanes);
  void runPath(uint64_t stop);
  void initialize(Register r);

  const Kernel &kernel;
  std::unique_ptr<SlotValue[]> slots;
  /// A slot is initialised by the first instruction to name it, so a warp pays
  /// only for the code that it reaches.
  std::vector<uint8_t> isReached, isInitialized;
  std::vector<std::byte> localMemory;

  Path running{};
  uint32_t joinPc = 0; // The running path stops here, to let others catch up.
  std::vector<Path> ready, waiting, spinning; // The earliest is last.
  uint64_t steps = 0, stepsAtRetry = 0, stepsAtWait = 0;
  uint32_t spinLine = 0;
  std::map<const Instruction *, uint64_t> polls;
};

/// Where a state space appears among generic addresses.
inline uint64_t getWindow(Space space) {
  return space >= Space::Shared ? uint64_t(space) << 56 : 0;
}

inline void checkAlignment(uint64_t address, unsigned size) {
  if (address & (size - 1))
    fail(Status::MisalignedAddress, "misaligned access of ", size, " bytes at ",
         Hex{address});
}

/// Turns a generic address into one within its state space.
inline void resolveGeneric(Space &space, uint64_t &address) {
  if (space != Space::Generic)
    return;
  space = Space::Global;
  for (Space windowed : {Space::Shared, Space::Local, Space::Param})
    if (address >> 32 == getWindow(windowed) >> 32)
      space = windowed;
  address -= getWindow(space);
}

} // namespace moe::emulator

#endif
