// Times runs of a layer.

#ifndef MOE_TOOLS_RUN_TIMER_H
#define MOE_TOOLS_RUN_TIMER_H

#include "CacheFlusher.h"

#include "llvm/Support/JSON.h"

#include <chrono>

namespace moe {

/// In milliseconds.
struct Timing {
  /// Adds the figures to the object that `out` is writing.
  void writeAttributes(llvm::json::OStream &out) const;

  double median, fastest;
  size_t runs;
  /// On CUDA, the median of each kernel.
  std::optional<std::vector<KernelTime>> kernels;
};

struct TimerOptions {
  /// The number of timed runs, or 0 for as many as take `duration`.
  unsigned repeat;
  std::chrono::milliseconds duration;
  int threads;
};

class Timer {
public:
  /// Says so on standard error if the device is emulated.
  static llvm::Expected<Timer> create(DLDevice device,
                                      const TimerOptions &options);

  llvm::Expected<Timing> measure(Execution &execution);

  llvm::StringRef getDeviceName() const { return device.name; }
  bool isEmulated() const { return flusher && isEmulator(device.name); }

private:
  /// Calls `run` at least `runs` times and for at least `duration`, each time
  /// with cold caches.
  llvm::Error sample(Execution &execution, size_t runs,
                     std::chrono::milliseconds duration,
                     llvm::function_ref<llvm::Error()> run);
  /// The same, as often as the options say. A `share` divides their duration.
  llvm::Error sample(Execution &execution, int share,
                     llvm::function_ref<llvm::Error()> run);
  llvm::Expected<std::vector<KernelTime>> measureKernels(Execution &execution);

  TimerOptions options;
  MoeDeviceInfo device;
  /// Null on the CPU.
  std::unique_ptr<CacheFlusher> flusher;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_TIMER_H
