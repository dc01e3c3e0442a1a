// Repeats runs with cold caches, and takes the medians of their times.

#include "Timer.h"

#include "llvm/Support/WithColor.h"

using namespace llvm;
using namespace moe;

void Timing::writeAttributes(json::OStream &out) const {
  out.attribute("median_ms", median);
  out.attribute("min_ms", fastest);
  out.attribute("runs", runs);
  if (kernels)
    out.attributeArray("kernels", [&] {
      for (const KernelTime &kernel : *kernels)
        out.value(json::Object{{"name", kernel.name},
                               {"median_ms", kernel.milliseconds}});
    });
}

static double findMedian(std::vector<double> times) {
  sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

Expected<moe::Timer> moe::Timer::create(DLDevice device,
                                        const TimerOptions &options) {
  Timer timer;
  timer.options = options;
  if (Error error = toError(moeDeviceGetInfo(device, &timer.device)))
    return error;
  if (device.device_type == kDLCUDA)
    if (Error error = CacheFlusher::create(timer.device, options.threads)
                          .moveInto(timer.flusher))
      return error;
  if (timer.isEmulated())
    WithColor::note(errs(), "moe-run")
        << "the device is emulated, so this is no GPU time\n";
  return timer;
}

Error moe::Timer::sample(Execution &execution, size_t runs,
                         std::chrono::milliseconds duration,
                         function_ref<Error()> run) {
  auto deadline = std::chrono::steady_clock::now() + duration;
  for (size_t i = 0; i < runs || std::chrono::steady_clock::now() < deadline;
       ++i) {
    // The same few tokens again would choose the same experts.
    if (Error error = execution.redrawActivations())
      return error;
    if (flusher)
      if (Error error = flusher->enqueue())
        return error;
    if (Error error = run())
      return error;
  }
  return Error::success();
}

Error moe::Timer::sample(Execution &execution, int share,
                         function_ref<Error()> run) {
  constexpr size_t fewestRuns = 5;
  return options.repeat
             ? sample(execution, options.repeat, {}, run)
             : sample(execution, fewestRuns, options.duration / share, run);
}

Expected<std::vector<KernelTime>>
moe::Timer::measureKernels(Execution &execution) {
  // The sizes alone decide which kernels run.
  std::vector<KernelTime> kernels;
  std::vector<std::vector<double>> times;
  auto profile = [&]() -> Error {
    if (Error error = execution.profile().moveInto(kernels))
      return error;
    times.resize(kernels.size());
    for (auto [kernel, list] : zip_equal(kernels, times))
      list.push_back(kernel.milliseconds);
    return Error::success();
  };
  if (Error error = sample(execution, /*share=*/5, profile))
    return error;
  for (auto [kernel, list] : zip_equal(kernels, times))
    kernel.milliseconds = findMedian(list);
  return kernels;
}

Expected<Timing> moe::Timer::measure(Execution &execution) {
  std::vector<double> times;
  auto run = [&] { return execution.run().moveInto(times.emplace_back()); };
  // The warm-up faults pages in, starts threads and raises clocks.
  if (Error error = sample(execution, 1, options.duration / 10, run))
    return error;
  times.clear();
  if (Error error = sample(execution, /*share=*/1, run))
    return error;
  Timing timing{findMedian(times), *min_element(times), times.size()};
  if (flusher)
    if (Error error = measureKernels(execution).moveInto(timing.kernels))
      return error;
  return timing;
}
