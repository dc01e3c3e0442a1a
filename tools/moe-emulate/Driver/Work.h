// What streams carry, and the vector clocks that order it.

#ifndef MOE_EMULATE_DRIVER_WORK_H
#define MOE_EMULATE_DRIVER_WORK_H

#include "Machine/Grid.h"

#include <functional>

namespace moe::emulator {

/// A queue whose work runs in order: a stream, or a branch of a graph.
using LaneId = unsigned;

/// A point in the order of work: how much of each lane comes before it.
struct Frontier {
  uint64_t get(LaneId lane) const {
    auto found = counts.find(lane);
    return found == counts.end() ? 0 : found->second;
  }
  void join(const Frontier &other) {
    for (auto [lane, count] : other.counts)
      counts[lane] = std::max(counts[lane], count);
  }
  bool covers(const Frontier &other) const {
    return std::ranges::all_of(other.counts, [&](const auto &entry) {
      return get(entry.first) >= entry.second;
    });
  }

  std::map<LaneId, uint64_t> counts;
};

/// Something enqueued on a stream, with its arguments frozen.
struct Work {
  /// For reports. Work that only marks a place has no name.
  std::string name;
  std::vector<std::string> trace;
  /// Returns false while it waits for another rank. A kernel adds its effects
  /// as it runs. Each launch of a graph runs a fresh copy.
  std::function<bool(Effects &, RunningKernels &)> run;
  Effects effects;
  bool isKernel = false;
  /// Work that shares this runs in the order of its enqueuing, on any streams.
  std::shared_ptr<Frontier> sequence;
  /// Lives as long as a graph that has captured the work.
  std::shared_ptr<void> heldByGraphs;
};

/// Work with its place in the order.
struct Operation {
  uint64_t getNumber() const { return frontier.get(lane); }
  bool precedes(const Frontier &point) const {
    return point.get(lane) >= getNumber();
  }

  Work work;
  LaneId lane;
  /// What it follows, and itself.
  Frontier frontier;
};

/// Lane 0 is the stream on which the capture began.
using Graph = std::vector<Operation>;

} // namespace moe::emulator

#endif
