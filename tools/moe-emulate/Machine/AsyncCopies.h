// The copies that a warp has issued and that its own threads wait for.

#ifndef MOE_EMULATE_MACHINE_ASYNCCOPIES_H
#define MOE_EMULATE_MACHINE_ASYNCCOPIES_H

#include "Machine/Ordering.h"

#include <deque>
#include <functional>

namespace moe::emulator {

/// A cp.async that is in flight.
struct AsyncCopy {
  std::array<std::byte, 16> value; // If the source was read at issue.
  const std::byte *source;         // Otherwise.
  uint32_t destination, group;
  uint8_t lane, size, sourceSize;
};

/// One thread's bulk copies from shared to global memory. Their reads and their
/// writes are waited for separately, so each has an agent.
struct BulkStores {
  /// Makes the writes that were issued before `time` and held back.
  void writeBefore(Clock time) {
    for (; !heldBack.empty() && heldBack.front().first < time;
         heldBack.pop_front())
      heldBack.front().second();
  }

  Agent reader, writer;
  CommitGroups groups;
  std::optional<Access> lastRead;
  std::deque<std::pair<Clock, std::function<void()>>> heldBack;
};

} // namespace moe::emulator

#endif
