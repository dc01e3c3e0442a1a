// Hands out a loop's items to the threads of libgomp.
//
// A range only says who does which item, and libgomp's barriers order the
// items' data, so every access is relaxed.

#include "ParallelLoop.h"
#include "Error.h"

#include <algorithm>
#include <pthread.h>

extern "C" {
void GOMP_parallel(void (*body)(void *), void *context, unsigned threads,
                   unsigned flags);
int omp_get_max_threads();
int omp_get_thread_num();
}

using namespace moe::runtime;

constexpr auto relaxed = std::memory_order_relaxed;

/// A forked child has none of libgomp's threads, which would wait for them.
static bool isForkedChild = false;
[[gnu::constructor]] static void watchForks() {
  pthread_atfork(nullptr, nullptr, [] { isForkedChild = true; });
}

namespace {
struct Range {
  static Range decode(uint64_t word) {
    return {int64_t(word & UINT32_MAX), int64_t(word >> 32)};
  }
  uint64_t encode() const { return uint64_t(end) << 32 | begin; }
  /// Negative once the owner has tried to take an item from an empty range.
  int64_t size() const { return end - begin; }

  int64_t begin, end;
};

struct Job {
  MoeAbiWorker *team;
  MoeAbiTask *task;
  const int64_t *arguments;
};
} // namespace

static int64_t steal(MoeAbiWorker *thief) {
  for (;;) {
    MoeAbiWorker *victim = nullptr;
    Range longest{0, 0};
    for (int i = 0; i < thief->teamSize; ++i) {
      Range range = Range::decode(thief->team[i].range.load(relaxed));
      if (range.size() > longest.size()) {
        victim = &thief->team[i];
        longest = range;
      }
    }
    if (!victim)
      return -1;
    // The half is rounded up, as OpenMP may never have started the victim.
    int64_t middle = longest.begin + longest.size() / 2;
    uint64_t expected = longest.encode();
    if (victim->range.compare_exchange_strong(
            expected, Range{longest.begin, middle}.encode(), relaxed)) {
      thief->range.store(Range{middle + 1, longest.end}.encode(), relaxed);
      return middle;
    }
  }
}

static int64_t takeItem(MoeAbiWorker *worker) {
  Range range = Range::decode(worker->range.fetch_add(1, relaxed));
  return range.size() > 0 ? range.begin : steal(worker);
}

static void joinJob(void *context) {
  const Job &job = *static_cast<const Job *>(context);
  int thread = omp_get_thread_num();
  if (thread < job.team->teamSize)
    job.task(job.arguments, thread, &job.team[thread], takeItem);
}

void ParallelLoop::run(int64_t items, MoeAbiTask *task,
                       const int64_t *arguments) noexcept {
  if (items <= 0)
    return;
  int teamSize = isForkedChild ? 1 : std::min(items, std::ssize(workers));
  for (int i = 0; i < teamSize; ++i) {
    Range share{items * i / teamSize, items * (i + 1) / teamSize};
    workers[i].range.store(share.encode(), relaxed);
    workers[i].team = workers.data();
    workers[i].teamSize = teamSize;
  }
  if (teamSize == 1)
    return task(arguments, 0, workers.data(), takeItem);
  // Even a short loop asks for every thread, because libgomp ends those that a
  // region leaves out, and the next one would have to start them again.
  Job job{workers.data(), task, arguments};
  GOMP_parallel(joinJob, &job, workers.size(), /*flags=*/0);
}

int moe::runtime::resolveThreads(int requested) {
  if (requested < 0 || requested > MOE_MAX_THREADS)
    refuse("'threads' is ", requested, ", but must be from 0 to ",
           MOE_MAX_THREADS);
  return requested ? requested
                   : std::min(omp_get_max_threads(), MOE_MAX_THREADS);
}
