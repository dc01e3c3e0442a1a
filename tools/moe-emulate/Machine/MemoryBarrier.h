// An mbarrier object.

#ifndef MOE_EMULATE_MACHINE_MEMORYBARRIER_H
#define MOE_EMULATE_MACHINE_MEMORYBARRIER_H

#include "Machine/Ordering.h"

namespace moe::emulator {

/// A phase completes when it has had all its arrivals and all the bytes that
/// were announced. Those who then pass it see what those who arrived had seen.
class MemoryBarrier {
public:
  MemoryBarrier(Agent agent, size_t offset) : agent(agent), offset(offset) {}

  void initialize(uint32_t arrivals);
  void arrive(uint32_t count);
  /// Makes the current phase need more arrivals.
  void expectArrivals(uint32_t count) { pendingArrivals += count; }
  /// Bytes may complete, as a negative number, before they are announced.
  void expectBytes(int64_t bytes);
  /// Makes the current phase cover the copies that completed at `time`.
  void coverCopies(Clock time);

  uint32_t getPhase() const { return phase; }
  std::string describe() const;

  const Agent agent; // Of the copies that complete here.
  View arrived, completed;
  std::optional<Access> lastBulkLoad;

private:
  void advanceIfComplete();

  size_t offset;
  uint32_t phase = 0, expectedArrivals = 0, pendingArrivals = 0;
  int64_t pendingBytes = 0;
};

} // namespace moe::emulator

#endif
