// The best rates that a device reaches on arithmetic alone and on reading
// alone. No layer can run faster than they allow.

#ifndef MOE_TOOLS_BENCH_CEILINGS_H
#define MOE_TOOLS_BENCH_CEILINGS_H

#include <cstddef>
#include <string>

namespace moe::bench {

/// A rate in units per second, and what reached it.
struct Rate {
  double perSecond = 0;
  std::string method;

  void keepBest(const Rate &other) {
    if (other.perSecond > perSecond)
      *this = other;
  }
};

struct Ceilings {
  std::string device;
  /// The CPU threads used; 0 on a GPU.
  int threads = 0;
  /// FLOP. Without bf16 instructions, bf16 is widened and has f32's rate.
  Rate f32, bf16;
  bool hasBf16Instructions = false;
  /// Bytes from main memory.
  Rate read;
};

/// How much to measure. The defaults outlast caches and start-up costs.
struct Effort {
  size_t readBytes = size_t(1) << 30;
  int loopSteps = 20000;
  int trials = 8;
  /// How long a GPU's matrix units run, for its power limit to take effect.
  double sustainedSeconds = 2;
};

/// These throw std::runtime_error when the device cannot be measured.
/// With `threads` 0, there is one for each available CPU.
Ceilings measureCPU(const Effort &effort, int threads);
Ceilings measureCUDA(const Effort &effort);

/// The PTX that measureCUDA runs on Hopper, which alone has wgmma, or on
/// others.
std::string ceilingKernels(bool isHopper);

} // namespace moe::bench

#endif // MOE_TOOLS_BENCH_CEILINGS_H
