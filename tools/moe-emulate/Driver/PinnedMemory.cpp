// Allocates pinned memory, and withholds from the host what it has not waited
// for.

#include "Driver/PinnedMemory.h"

namespace moe::emulator {

static std::byte *getData(Range range) {
  return reinterpret_cast<std::byte *>(range.begin);
}

void *PinnedMemory::allocate(size_t size) {
  if (size > PTRDIFF_MAX)
    throw std::bad_alloc();
  std::vector<std::byte> bytes(size);
  std::byte *data = bytes.data();
  fillWithPoison(data, size);
  allocations.emplace(uintptr_t(data), std::move(bytes));
  return data;
}

void PinnedMemory::free(void *data) {
  if (!allocations.erase(uintptr_t(data)))
    fail(Status::InvalidValue, data, " is not a pinned allocation");
}

bool PinnedMemory::holds(uint64_t address, uint64_t size) const {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin())
    return false;
  const auto &[first, bytes] = *std::prev(after);
  uint64_t offset = address - first;
  if (offset >= bytes.size())
    return false;
  if (size > bytes.size() - offset)
    fail(Status::InvalidValue, "out-of-bounds access of ", size,
         " bytes at offset ", offset, " of a pinned allocation of ",
         bytes.size(), " bytes");
  return true;
}

void HostView::save(const Operation &operation, const RangeSet &ranges,
                    std::vector<Copy> &copies) {
  for (Range range : ranges.get())
    if (!GlobalMemory::isDeviceAddress(range.begin))
      copies.push_back({operation.work.name,
                        operation.frontier,
                        range,
                        {getData(range), getData(range) + range.size()}});
}

bool HostView::deliver(const Copy &copy) {
  std::ranges::copy(copy.bytes, getData(copy.range));
  return true;
}

/// What the device changes is no fault of the host's.
void HostView::forgetSources(Range written) {
  std::erase_if(sources,
                [&](const Copy &copy) { return copy.range.overlaps(written); });
}

void HostView::noteEnqueued(const Operation &operation) {
  save(operation, operation.work.effects.reads, sources);
  for (const Copy &copy : withheld)
    forgetSources(copy.range);
}

void HostView::noteStarted(const Operation &operation) {
  const Effects &effects = operation.work.effects;
  std::erase_if(withheld, [&](const Copy &copy) {
    return (effects.reads.find(copy.range) ||
            effects.writes.find(copy.range)) &&
           deliver(copy);
  });
}

void HostView::noteFinished(const Operation &operation) {
  size_t first = withheld.size();
  save(operation, operation.work.effects.writes, withheld);
  for (size_t i = first; i < withheld.size(); ++i) {
    Range range = withheld[i].range;
    fillWithPoison(getData(range), range.size());
    forgetSources(range);
  }
}

void HostView::noteObserved(const Frontier &point) {
  std::erase_if(withheld, [&](const Copy &copy) {
    return point.covers(copy.frontier) && deliver(copy);
  });
  auto isDone = [&](const Copy &copy) { return point.covers(copy.frontier); };
  for (const Copy &source : sources)
    if (isDone(source) && !std::equal(source.bytes.begin(), source.bytes.end(),
                                      getData(source.range)))
      fail(Status::LaunchFailed,
           "the host changed pinned memory before it had "
           "waited for the ",
           source.name, " that reads it");
  std::erase_if(sources, isDone);
}

} // namespace moe::emulator
