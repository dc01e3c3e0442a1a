// Counts an mbarrier's arrivals and bytes.

#include "Machine/MemoryBarrier.h"

#include "Error.h"

namespace moe::emulator {

static constexpr int64_t largestCount = (1 << 20) - 1;

void MemoryBarrier::initialize(uint32_t arrivals) {
  if (!arrivals || arrivals > largestCount)
    fail(Status::IllegalInstruction, "an mbarrier cannot expect ", arrivals,
         " arrivals");
  expectedArrivals = pendingArrivals = arrivals;
  phase = pendingBytes = 0;
  arrived.clear();
  completed.clear();
}

void MemoryBarrier::arrive(uint32_t count) {
  if (!count || count > pendingArrivals)
    fail(Status::LaunchFailed, count, " more arrivals do not fit ", describe());
  pendingArrivals -= count;
  advanceIfComplete();
}

void MemoryBarrier::expectBytes(int64_t bytes) {
  pendingBytes += bytes;
  if (std::abs(pendingBytes) > largestCount)
    fail(Status::LaunchFailed, "the byte count overflows in ", describe());
  advanceIfComplete();
}

void MemoryBarrier::coverCopies(Clock time) {
  arrived[Seen].learn(agent, Horizon::before(time + 1));
}

void MemoryBarrier::advanceIfComplete() {
  if (pendingArrivals || pendingBytes)
    return;
  ++phase;
  pendingArrivals = expectedArrivals;
  completed = arrived;
}

std::string MemoryBarrier::describe() const {
  return concat("the mbarrier at shared offset ", offset, ", whose phase ",
                phase, " lacks ", pendingArrivals, " of ", expectedArrivals,
                " arrivals and ", pendingBytes, " bytes");
}

} // namespace moe::emulator
