// Page-locked host memory, which streams use while the host runs on.

#ifndef MOE_EMULATE_DRIVER_PINNEDMEMORY_H
#define MOE_EMULATE_DRIVER_PINNEDMEMORY_H

#include "Driver/Work.h"

namespace moe::emulator {

class PinnedMemory {
public:
  /// Returns poisoned memory.
  void *allocate(size_t size);
  void free(void *data);
  /// Whether the address is pinned. If so, fails unless all `size` bytes are.
  bool holds(uint64_t address, uint64_t size) const;

private:
  std::map<uint64_t, std::vector<std::byte>> allocations;
};

/// Makes the host wait for a device's work on pinned memory. Until it has, it
/// finds poison where the work wrote, and may not change what the work reads.
class HostView {
public:
  void noteEnqueued(const Operation &operation);
  void noteStarted(const Operation &operation);
  void noteFinished(const Operation &operation);
  /// The host has learnt that the work before `point` has finished.
  void noteObserved(const Frontier &point);
  /// Forgets all, for a device that has failed.
  void clear() { *this = {}; }

private:
  struct Copy {
    std::string name;
    Frontier frontier;
    Range range;
    std::vector<std::byte> bytes;
  };
  static void save(const Operation &operation, const RangeSet &ranges,
                   std::vector<Copy> &copies);
  static bool deliver(const Copy &copy);
  void forgetSources(Range written);

  std::vector<Copy> sources, withheld;
};

} // namespace moe::emulator

#endif
