// The work-stealing loop that generated CPU code runs on.

#ifndef MOE_RUNTIME_PARALLELLOOP_H
#define MOE_RUNTIME_PARALLELLOOP_H

#include "moe/ModuleABI.h"

#include <atomic>
#include <memory_resource>
#include <vector>

/// The items that one thread has yet to start. It has 128 bytes to itself, as
/// CPUs fetch cache lines in pairs.
struct alignas(128) MoeAbiWorker {
  /// The first item in the low half, and the end in the high half.
  std::atomic<uint64_t> range;
  MoeAbiWorker *team;
  int teamSize;
};

namespace moe::runtime {

/// Turns a caller's count of threads, where 0 is the default, into a real one.
int resolveThreads(int requested);

/// Each thread starts with an equal run of the items and takes them in order.
/// One that runs out steals the back half of the longest run left, so that
/// neighbouring items, which share data, mostly stay on one thread.
class ParallelLoop {
public:
  ParallelLoop(int threads, std::pmr::memory_resource *memory)
      : workers(threads, memory) {}

  /// Behaves as MoeAbiCall::parallelFor. Can be called again and again.
  void run(int64_t items, MoeAbiTask *task, const int64_t *arguments) noexcept;

private:
  std::pmr::vector<MoeAbiWorker> workers;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_PARALLELLOOP_H
