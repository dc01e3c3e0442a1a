// A warp: its registers, its diverged lanes, and what it has synchronised with.

#ifndef MOE_EMULATE_MACHINE_WARP_H
#define MOE_EMULATE_MACHINE_WARP_H

#include "Error.h"
#include "Ptx/Program.h"

#include <array>
#include <bit>
#include <memory>

namespace moe::emulator {

class Block;

template <typename T>
using Lanes = std::array<T, warpSize>;
inline constexpr unsigned maxWarps = 32;

/// Logical time. A warp's clock advances whenever it synchronises.
using Clock = uint32_t;
using VectorClock = std::array<Clock, maxWarps>;

template <typename Visit>
void forEachLane(LaneMask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1)
    visit(unsigned(std::countr_zero(lanes)));
}

/// A cp.async that its thread has not yet waited for.
struct AsyncCopy {
  std::array<std::byte, 16> value; // If the source was read at issue.
  const std::byte *source;         // Otherwise.
  uint32_t destination, group;
  uint8_t lane, size, sourceSize;
};

/// Lanes that have diverged are kept as paths. The path earliest in the code
/// runs first, and paths that meet merge.
class Warp {
public:
  Warp(Block &block, unsigned index);

  /// Prepares for a new block, in which all earlier clocks are in the past.
  void start(Clock now);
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

  // Happens-before.
  /// Orders the earlier accesses of `members` before their later ones.
  void synchronize(LaneMask members);
  /// Whether the current lane is ordered after what `lanes` of warp `other`
  /// did at `time`.
  bool isAfter(Clock time, unsigned other, LaneMask lanes) const {
    return time < seen[other] || (other == index && isAfterLanes(time, lanes));
  }

  // Memory, for the current lane.
  const std::byte *load(Space space, uint64_t address, unsigned size);
  void store(Space space, uint64_t address, unsigned size,
             const std::byte *value);
  std::byte *accessAtomically(Space space, uint64_t address, unsigned size);
  /// Finishes the copies of `lanes`, except for their last `kept` groups.
  void completeCopies(LaneMask lanes, int64_t kept);

  Block &block;
  const unsigned index;
  unsigned lane = 0; // The lane that accesses memory, and that a fault names.
  LaneMask live = 0;
  const Instruction *current = nullptr;
  std::optional<unsigned> barrier;
  Clock clock = 0;
  VectorClock seen{}; // Everything that warp w did before seen[w] is visible.
  std::vector<AsyncCopy> copies;
  Lanes<uint32_t> committedGroups{};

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
  void initializeSlots(uint32_t end);
  bool isAfterLanes(Clock time, LaneMask lanes) const;
  std::byte *accessUnshared(Space space, uint64_t address, unsigned size);

  const Kernel &kernel;
  std::unique_ptr<SlotValue[]> slots;
  uint32_t initializedSlots = 0;
  std::vector<std::byte> localMemory;

  Path running{};
  uint32_t joinPc = 0; // The running path stops here, to let others catch up.
  std::vector<Path> ready, waiting; // The earliest is last.
  uint64_t steps = 0, stepsAtRetry = 0;
  /// Like `seen`, between lanes that synchronised without the rest.
  Lanes<Lanes<Clock>> seenOfLane{};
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
