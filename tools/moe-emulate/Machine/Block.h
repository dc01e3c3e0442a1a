// A thread block: schedules its warps and keeps its barriers.

#ifndef MOE_EMULATE_MACHINE_BLOCK_H
#define MOE_EMULATE_MACHINE_BLOCK_H

#include "Machine/GlobalMemory.h"
#include "Machine/SharedMemory.h"

#include <random>

namespace moe::emulator {

struct Launch {
  const Kernel *kernel;
  Dim3 grid, block;
  uint32_t dynamicSharedBytes;
  std::vector<std::byte> parameters;
  uint64_t stepLimit;
};

/// Runs every block of a launch, one at a time in an order drawn from `random`.
/// A Fault names the kernel, block, thread and line.
void runGrid(Launch &launch, GlobalMemory &global, std::mt19937_64 &random);

/// One object serves all the blocks of a launch in turn.
class Block {
public:
  Block(Launch &launch, GlobalMemory &global, std::mt19937_64 &random);

  void run(Dim3 blockId);
  Clock tick() { return ++now; }

  /// Counts a whole warp in at a barrier that expects `threads`, or with zero
  /// every warp that has not exited. `votes` feed bar.red.
  void arrive(Warp &warp, unsigned barrierId, unsigned threads, LaneMask votes);

  Launch &launch;
  GlobalMemory &global;
  std::mt19937_64 &random;
  std::vector<Dim3> threadIds;
  SharedMemory shared;
  Dim3 id;
  /// The outcome of the barrier last released, for bar.red.
  unsigned votesFor = 0, votesAgainst = 0;

private:
  struct Barrier {
    unsigned arrivedWarps = 0, threads = 0, votesFor = 0, votesAgainst = 0;
    VectorClock seen{};
  };

  bool runWarp(Warp &warp);
  void releaseIfComplete(unsigned barrierId);
  [[noreturn]] void reportDeadlock();
  [[noreturn]] void report(const Warp &warp, const Fault &fault) const;

  std::vector<Warp> warps;
  std::vector<Warp *> unfinished;
  std::array<Barrier, 16> barriers;
  Clock now = 0;
};

} // namespace moe::emulator

#endif
