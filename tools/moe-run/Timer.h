// Times runs of a layer.

#ifndef MOE_TOOLS_RUN_TIMER_H
#define MOE_TOOLS_RUN_TIMER_H

#include "CacheFlusher.h"

#include "llvm/Support/JSON.h"

#include <chrono>

namespace moe {

/// The medians of one function of a step, in milliseconds.
struct FunctionTiming {
  std::string name;
  double median;
  /// What it keeps for later functions.
  uint64_t savedBytes;
  /// On CUDA.
  std::vector<KernelTime> kernels;
};

/// In milliseconds.
struct Timing {
  /// Adds the figures to the object that `out` is writing.
  void writeAttributes(llvm::json::OStream &out) const;

  double median, fastest;
  size_t runs;
  std::vector<FunctionTiming> functions;
  bool hasKernels;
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

  /// With several ranks, the root gets the slowest time of each run, and its
  /// own for kernels.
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
  /// The same for each function in turn, briefly.
  llvm::Error sampleFunctions(Execution &execution,
                              llvm::function_ref<llvm::Error(size_t)> run);
  llvm::Error measureFunctions(Execution &execution, Timing &timing);
  llvm::Error measureKernels(Execution &execution, Timing &timing);
  llvm::Error flush() {
    return flusher ? flusher->enqueue() : llvm::Error::success();
  }

  TimerOptions options;
  MoeDeviceInfo device;
  /// Null on the CPU.
  std::unique_ptr<CacheFlusher> flusher;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_TIMER_H
