// Repeats runs with cold caches, and takes the medians of their times.

#include "Timer.h"
#include "moe/Driver/Diagnostics.h"

#include "llvm/Support/WithColor.h"

#include <map>

using namespace llvm;
using namespace moe;

void Timing::writeAttributes(json::OStream &out) const {
  out.attribute("median_ms", median);
  out.attribute("min_ms", fastest);
  out.attribute("runs", runs);
  out.attributeArray("functions", [&] {
    for (const FunctionTiming &function : functions)
      out.value(json::Object{{"name", function.name},
                             {"median_ms", function.median},
                             {"saved_bytes", function.savedBytes}});
  });
  if (hasKernels)
    out.attributeArray("kernels", [&] {
      for (const FunctionTiming &function : functions)
        for (const KernelTime &kernel : function.kernels)
          out.value(json::Object{{"name", kernel.name},
                                 {"function", function.name},
                                 {"median_ms", kernel.milliseconds}});
    });
}

/// Makes each time that of the rank which was the slowest in that run.
static Error keepSlowest(Team &team, std::vector<double> &times) {
  auto ranks = team.gatherLists(times);
  if (!ranks)
    return ranks.takeError();
  for (const std::vector<double> &others : *ranks)
    for (auto [time, other] : zip_equal(times, others))
      time = std::max(time, other);
  return Error::success();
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
    if (Error error = CacheFlusher::create(timer.device, device.device_id,
                                           options.threads)
                          .moveInto(timer.flusher))
      return error;
  if (timer.isEmulated())
    WithColor::note(getDiagnostics(), "moe-run")
        << "the device is emulated, so this is no GPU time\n";
  return timer;
}

Error moe::Timer::sample(Execution &execution, size_t runs,
                         std::chrono::milliseconds duration,
                         function_ref<Error()> run) {
  auto deadline = std::chrono::steady_clock::now() + duration;
  for (size_t i = 0;; ++i) {
    // The same few tokens again would choose the same experts.
    if (Error error = execution.redrawActivations())
      return error;
    // The root's clock decides, and the ranks start together.
    auto goOn = execution.getTeam().share<char>(
        i < runs || std::chrono::steady_clock::now() < deadline);
    if (!goOn || !goOn->front())
      return goOn.takeError();
    if (Error error = flush())
      return error;
    if (Error error = run())
      return error;
  }
}

Error moe::Timer::sample(Execution &execution, int share,
                         function_ref<Error()> run) {
  constexpr size_t fewestRuns = 5;
  return options.repeat
             ? sample(execution, options.repeat, {}, run)
             : sample(execution, fewestRuns, options.duration / share, run);
}

Error moe::Timer::sampleFunctions(Execution &execution,
                                  function_ref<Error(size_t)> run) {
  return sample(execution, /*share=*/5, [&]() -> Error {
    for (size_t i = 0; i < execution.getStep().functions.size(); ++i) {
      // In a model, other layers run between a layer's functions.
      if (Error error = i > 0 ? flush() : Error::success())
        return error;
      if (Error error = run(i))
        return error;
    }
    return Error::success();
  });
}

Error moe::Timer::measureFunctions(Execution &execution, Timing &timing) {
  const Step &step = execution.getStep();
  std::vector<std::vector<double>> times(step.functions.size());
  auto run = [&](size_t i) {
    return execution.runFunction(i).moveInto(times[i].emplace_back());
  };
  if (!step.hasSeveralFunctions())
    times[0] = {timing.median};
  else if (Error error = sampleFunctions(execution, run))
    return error;
  for (auto [i, function] : enumerate(step.functions)) {
    if (Error error = keepSlowest(execution.getTeam(), times[i]))
      return error;
    timing.functions.push_back({function.getName().str(), findMedian(times[i]),
                                execution.getSavedBytes(i)});
  }
  return Error::success();
}

Error moe::Timer::measureKernels(Execution &execution, Timing &timing) {
  // The sizes alone decide which kernels run, so their place names them.
  std::map<std::pair<size_t, size_t>, std::vector<double>> times;
  auto profile = [&](size_t i) -> Error {
    std::vector<KernelTime> &kernels = timing.functions[i].kernels;
    if (Error error = execution.profile(i).moveInto(kernels))
      return error;
    for (auto [place, kernel] : enumerate(kernels))
      times[{i, place}].push_back(kernel.milliseconds);
    return Error::success();
  };
  if (Error error = sampleFunctions(execution, profile))
    return error;
  for (const auto &[place, list] : times)
    timing.functions[place.first].kernels[place.second].milliseconds =
        findMedian(list);
  timing.hasKernels = true;
  return Error::success();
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
  if (Error error = keepSlowest(execution.getTeam(), times))
    return error;
  Timing timing{findMedian(times), *min_element(times), times.size()};
  if (Error error = measureFunctions(execution, timing))
    return error;
  if (flusher)
    if (Error error = measureKernels(execution, timing))
      return error;
  return timing;
}
