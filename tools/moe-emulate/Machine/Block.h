// A thread block: schedules its warps and its asynchronous work, and keeps its
// barriers.

#ifndef MOE_EMULATE_MACHINE_BLOCK_H
#define MOE_EMULATE_MACHINE_BLOCK_H

#include "Machine/Grid.h"
#include "Machine/MemoryBarrier.h"
#include "Machine/SharedMemory.h"

namespace moe::emulator {

inline constexpr unsigned warpgroupSize = 4;

/// One object serves many blocks of a launch in turn.
class Block {
public:
  explicit Block(Grid &grid);

  void start(uint64_t blockSerial);
  /// Gives each warp up to `rounds` turns. Returns false if the block only
  /// waited, for what it cannot bring about itself.
  bool run(unsigned rounds);
  bool isFinished() const { return unfinished.empty(); }
  /// Notes an effect that may end somebody's wait, or a wait that goes on.
  void noteProgress() { hasProgressed = true; }
  void noteSpin() { hasSpun = true; }
  std::string describeWaits() const;
  [[noreturn]] void reportStall(const std::string &cause) const;

  Clock tick() { return ++now; }
  Agent addAgent() { return agents++; }
  Agent getWarpgroupAgent(const Warp &warp) const {
    return warps.size() + warp.index / warpgroupSize;
  }

  /// Counts a whole warp in at a barrier that expects `threads`, or with zero
  /// every warp that has not exited. `votes` feed bar.red.
  void arrive(Warp &warp, unsigned barrierId, unsigned threads, LaneMask votes);
  /// Holds a warp until the rest of its warpgroup is at the same instruction,
  /// which orders no memory. The last to come gets all four.
  std::span<Warp> gatherWarpgroup(Warp &warp);
  MemoryBarrier &initializeMemoryBarrier(const Warp &warp, uint64_t address);
  MemoryBarrier &getMemoryBarrier(const Warp &warp, uint64_t address);

  /// Draws whether some asynchronous work is done as soon as it is issued.
  bool completesEarly();
  /// Completes work of the warp's current instruction: now, after a while, or
  /// once the block can do nothing else.
  void defer(Warp &warp, std::function<void()> complete);

  /// Notes that `lanes` have exited, or have let the next kernel start.
  void trigger(Warp &warp, LaneMask lanes);

  Grid &grid;
  Launch &launch;
  std::vector<Dim3> threadIds;
  SharedMemory shared;
  Releases releases;
  Dim3 id;
  uint64_t serial = 0;
  /// The outcome of the barrier last released, for bar.red.
  unsigned votesFor = 0, votesAgainst = 0;
  /// What setmaxnreg has given up, in registers a thread for one warp.
  unsigned spareRegisters = 0;

private:
  struct Barrier {
    unsigned arrivedWarps = 0, threads = 0, votesFor = 0, votesAgainst = 0;
    View arrived;
  };
  struct Place {
    unsigned thread;
    uint32_t line;
  };
  struct Deferred {
    std::function<void()> complete;
    uint64_t dueRound;
    Place place;
  };

  static Place getPlace(const Warp &warp);
  bool runWarps();
  void complete(size_t deferredIndex);
  void finish();
  void checkWaitedFor(const std::optional<Access> &copy) const;
  void releaseIfComplete(unsigned barrierId);
  [[noreturn]] void report(Place place, const Fault &fault) const;

  std::vector<Warp> warps;
  std::vector<Warp *> unfinished;
  std::array<Barrier, 16> barriers;
  std::map<uint64_t, MemoryBarrier> memoryBarriers;
  std::deque<Deferred> deferred;
  uint64_t round = 0;
  Clock now = 0;
  Agent agents = 0;
  bool hasProgressed = false, hasSpun = false, waitsBeforeTrigger = false;
};

} // namespace moe::emulator

#endif
