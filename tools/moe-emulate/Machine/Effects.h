// The memory that a piece of work on a stream touches.

#ifndef MOE_EMULATE_MACHINE_EFFECTS_H
#define MOE_EMULATE_MACHINE_EFFECTS_H

#include <algorithm>
#include <cstdint>
#include <vector>

namespace moe::emulator {

struct Range {
  uint64_t begin, end;

  uint64_t size() const { return end - begin; }
  bool overlaps(Range other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

/// A set of addresses. Adding is cheap enough for every store of a kernel.
class RangeSet {
public:
  void add(uint64_t address, uint64_t size) {
    if (!size)
      return;
    if (ranges.size() > merged && ranges.back().end == address)
      ranges.back().end += size;
    else
      ranges.push_back({address, address + size});
    if (ranges.size() > 2 * merged + 1024)
      merge();
  }

  /// Sorted and disjoint.
  const std::vector<Range> &get() const {
    merge();
    return ranges;
  }

  /// The first range that overlaps `range`, or null.
  const Range *find(Range range) const {
    auto found = std::ranges::upper_bound(get(), range.begin, {}, &Range::end);
    return found != ranges.end() && found->overlaps(range) ? &*found : nullptr;
  }

private:
  void merge() const {
    if (merged == ranges.size())
      return;
    std::ranges::sort(ranges, {}, &Range::begin);
    merged = 1;
    for (Range range : ranges) {
      Range &last = ranges[merged - 1];
      if (range.begin <= last.end)
        last.end = std::max(last.end, range.end);
      else
        ranges[merged++] = range;
    }
    ranges.resize(merged);
  }

  mutable std::vector<Range> ranges;
  mutable size_t merged = 0;
};

/// A kernel's reads are left out, since it may discard what it loads.
struct Effects {
  RangeSet reads, writes, atomics;
};

} // namespace moe::emulator

#endif
