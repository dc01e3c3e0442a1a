// A running kernel: schedules its blocks, and watches their use of global
// memory.

#ifndef MOE_EMULATE_MACHINE_GRID_H
#define MOE_EMULATE_MACHINE_GRID_H

#include "Machine/Effects.h"
#include "Machine/GlobalHistory.h"
#include "Machine/GlobalMemory.h"
#include "Settings.h"

#include <random>

namespace moe::emulator {

struct Launch {
  const Kernel *kernel;
  Dim3 grid, block;
  uint32_t dynamicSharedBytes;
  std::vector<std::byte> parameters;
  bool isCooperative = false;
  bool mayStartEarly = false; // Programmatic dependent launch.

  unsigned countWarps() const {
    return (block.count() + warpSize - 1) / warpSize;
  }
  /// How many blocks the device holds at once.
  uint64_t countResidentBlocks(const Settings &settings) const;
};

/// The kernels of a stream that may still be running when the next one starts,
/// if that one may start early.
using RunningKernels = std::vector<std::shared_ptr<const Footprint>>;

class Grid {
public:
  Grid(Launch &launch, const Settings &settings, GlobalMemory &memory,
       std::mt19937_64 &random, RunningKernels &running, Effects &effects);

  /// Runs every block, and updates the running kernels and the effects. A Fault
  /// names the kernel, block, thread and line.
  void run();

  /// The block that starts as number `serial`.
  Dim3 getBlockId(uint64_t serial) const;

  /// Checks an access to global memory by the warp's current lane.
  std::byte *access(const Warp &warp, const Access &access, uint64_t address,
                    uint64_t size) {
    std::byte *data = memory.access(address, size);
    if (!access.isRead())
      (access.isStrong() ? effects.atomics : effects.writes).add(address, size);
    if (history || footprint)
      watch(warp, access, address, size);
    return data;
  }

  Launch &launch;
  const Settings &settings;
  GlobalMemory &memory;
  std::mt19937_64 &random;
  /// Kept only if the blocks have a way to communicate.
  std::optional<GlobalHistory> history;
  Releases releases;
  /// Some block let the next kernel start before it had waited for the last.
  bool triggersBeforeWait = false;

private:
  using Blocks = std::vector<std::unique_ptr<Block>>;

  void watch(const Warp &warp, const Access &access, uint64_t address,
             uint64_t size);
  void runBlocks();
  [[noreturn]] void reportDeadlock(const Blocks &resident,
                                   uint64_t unstarted) const;

  RunningKernels &running;
  Effects &effects;
  std::shared_ptr<Footprint> footprint;
  uint64_t firstBlock, blockStride;
};

} // namespace moe::emulator

#endif
