// Measures the CPU's ceilings. Noise only ever slows a trial, so each ceiling
// is the best of several.

#include "Arithmetic.h"
#include "Ceilings.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <thread>

namespace moe::bench {
namespace {

using Clock = std::chrono::steady_clock;

std::vector<int> availableCPUs() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof(set), &set) != 0)
    throw std::runtime_error("cannot list the CPUs that this process may use");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, &set))
      cpus.push_back(cpu);
  return cpus;
}

/// Keeps the calling thread to its own share of `cpus`. The scheduler can leave
/// two new threads on one CPU for longer than a trial lasts.
void bindToShare(const std::vector<int> &cpus, size_t thread, size_t threads) {
  size_t first = thread * cpus.size() / threads;
  size_t end = std::max(first + 1, (thread + 1) * cpus.size() / threads);
  cpu_set_t share;
  CPU_ZERO(&share);
  for (size_t index = first; index < end; ++index)
    CPU_SET(cpus[index], &share);
  sched_setaffinity(0, sizeof(share), &share);
}

/// The seconds that `threads` threads take over `chunks` calls of `work`, not
/// counting their start. Chunks are claimed, so that slow cores still help.
double timeChunks(int threads, size_t chunks,
                  const std::function<void(size_t)> &work) {
  std::vector<int> cpus = availableCPUs();
  std::atomic<int> arrived = 0;
  std::atomic<size_t> next = 0;
  std::vector<Clock::time_point> starts(threads), ends(threads);
  auto claimChunks = [&](int thread) {
    bindToShare(cpus, thread, threads);
    for (++arrived; arrived < threads;)
      std::this_thread::yield();
    starts[thread] = Clock::now();
    for (size_t chunk = next++; chunk < chunks; chunk = next++)
      work(chunk);
    ends[thread] = Clock::now();
  };
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread)
    workers.emplace_back(claimChunks, thread);
  for (std::thread &worker : workers)
    worker.join();
  return std::chrono::duration<double>(std::ranges::max(ends) -
                                       std::ranges::min(starts))
      .count();
}

Rate measureArithmetic(const ArithmeticLoop &loop, const Effort &effort,
                       int threads) {
  size_t chunks = size_t(100) * threads;
  double flop = double(chunks) * effort.loopSteps * loop.flopPerStep;
  Rate best;
  for (int trial = 0; trial < effort.trials; ++trial) {
    double seconds = timeChunks(threads, chunks,
                                [&](size_t) { loop.run(effort.loopSteps); });
    best.keepBest({flop / seconds, loop.instructions});
  }
  return best;
}

using CacheLine = uint64_t __attribute__((vector_size(64)));
constexpr size_t hugePageBytes = size_t(2) << 20;
constexpr size_t linesPerPage = hugePageBytes / sizeof(CacheLine);

enum class Prefetch { None, ToL1, ToL2 };

/// One way to read memory. CPUs differ in which is fastest.
struct ReadPattern {
  size_t streams;
  Prefetch prefetch;

  std::string describe() const {
    const char *suffixes[] = {"", ", prefetched to L1", ", prefetched to L2"};
    return std::to_string(streams) + (streams == 1 ? " stream" : " streams") +
           suffixes[int(prefetch)];
  }
};

constexpr size_t linesAheadToL1 = 16, linesAheadToL2 = 64;

/// Reads every byte of a huge page, as equal parts side by side.
#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void readPage(const CacheLine *page, ReadPattern pattern) {
  size_t streamLines = linesPerPage / pattern.streams;
  CacheLine sum = {};
  for (size_t step = 0; step < streamLines; step += 2)
    for (size_t line = step; line < linesPerPage; line += streamLines)
      for (const CacheLine *at : {page + line, page + line + 1}) {
        if (pattern.prefetch == Prefetch::ToL1)
          __builtin_prefetch(at + linesAheadToL1, /*write=*/0, /*locality=*/3);
        else if (pattern.prefetch == Prefetch::ToL2)
          __builtin_prefetch(at + linesAheadToL2, /*write=*/0, /*locality=*/2);
        sum ^= *at;
      }
  [[maybe_unused]] volatile CacheLine kept = sum;
}

Rate measureReading(const Effort &effort, int threads) {
  size_t pages = (effort.readBytes + hugePageBytes - 1) / hugePageBytes;
  size_t bytes = pages * hugePageBytes;
  // The spare page is where the last prefetches point.
  std::unique_ptr<void, decltype(&std::free)> memory(
      std::aligned_alloc(hugePageBytes, bytes + hugePageBytes), std::free);
  if (!memory)
    throw std::runtime_error("cannot allocate " + std::to_string(bytes) +
                             " bytes to read");
  madvise(memory.get(), bytes, MADV_HUGEPAGE);

  // Pages that were never written, or are all alike, may share their memory.
  timeChunks(threads, pages, [&](size_t page) {
    constexpr size_t words = hugePageBytes / sizeof(uint64_t);
    uint64_t *first = static_cast<uint64_t *>(memory.get()) + page * words;
    std::iota(first, first + words, page * words);
  });

  Rate best;
  ReadPattern bestPattern{};
  auto measure = [&](ReadPattern pattern) {
    double seconds = timeChunks(threads, pages, [&](size_t page) {
      readPage(static_cast<const CacheLine *>(memory.get()) +
                   page * linesPerPage,
               pattern);
    });
    if (double rate = double(bytes) / seconds; rate > best.perSecond) {
      best = {rate, pattern.describe()};
      bestPattern = pattern;
    }
  };
  for (size_t streams : {1, 2, 4, 8})
    for (Prefetch prefetch : {Prefetch::None, Prefetch::ToL1, Prefetch::ToL2})
      measure({streams, prefetch});
  for (int trial = 1; trial < effort.trials; ++trial)
    measure(bestPattern);
  return best;
}

std::string processorName() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);)
    if (size_t colon = line.find(": ");
        line.starts_with("model name") && colon != std::string::npos)
      return line.substr(colon + 2);
  return "CPU";
}

} // namespace

Ceilings measureCPU(const Effort &effort, int threads) {
  std::vector<ArithmeticLoop> loops = supportedArithmeticLoops();
  if (loops.empty())
    throw std::runtime_error("this CPU has none of AVX2, AVX-512 and NEON");

  if (threads == 0)
    threads = int(availableCPUs().size());
  Ceilings ceilings{.device = processorName(), .threads = threads};
  for (const ArithmeticLoop &loop : loops) {
    Rate rate = measureArithmetic(loop, effort, threads);
    ceilings.bf16.keepBest(rate);
    if (loop.operands == Operands::F32)
      ceilings.f32.keepBest(rate);
    else
      ceilings.hasBf16Instructions = true;
  }
  ceilings.read = measureReading(effort, threads);
  return ceilings;
}

} // namespace moe::bench
