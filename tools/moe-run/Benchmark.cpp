// Times a layer's runs, and reports them to people or as JSON.

#include "Benchmark.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/WithColor.h"

#include <chrono>

using namespace llvm;
using namespace moe;
using namespace std::chrono_literals;

/// Returns the sorted times of at least `runs` runs, that last at least
/// `duration` together.
static Expected<std::vector<double>>
timeRuns(Execution &execution, size_t runs,
         std::chrono::milliseconds duration) {
  auto deadline = std::chrono::steady_clock::now() + duration;
  std::vector<double> times;
  while (times.size() < runs || std::chrono::steady_clock::now() < deadline) {
    // The same few tokens again would find their experts' weights in cache.
    if (Error error = execution.redrawActivations())
      return error;
    if (Error error = execution.run().moveInto(times.emplace_back()))
      return error;
  }
  sort(times);
  return times;
}

Error moe::runBenchmark(const Layer &layer, const Bindings &bindings,
                        const ExecutionOptions &executionOptions,
                        const BenchmarkOptions &options, raw_ostream &report) {
  MoeDeviceInfo device;
  if (Error error = toError(moeDeviceGetInfo(layer.getDevice(), &device)))
    return error;
  auto execution = Execution::prepare(layer, bindings, executionOptions);
  if (!execution)
    return execution.takeError();
  // The warm-up faults pages in, starts threads and raises clocks.
  if (Error error = timeRuns(**execution, 1, 100ms).takeError())
    return error;
  auto times = options.repeat ? timeRuns(**execution, options.repeat, 0s)
                              : timeRuns(**execution, 5, 1s);
  if (!times)
    return times.takeError();

  size_t runs = times->size();
  double median = ((*times)[(runs - 1) / 2] + (*times)[runs / 2]) / 2;
  bool isOnCPU = layer.getDevice().device_type == kDLCPU;
  bool isEmulated =
      !isOnCPU && StringRef(device.name).contains_insensitive("emulat");
  if (isEmulated)
    WithColor::note(errs(), "moe-run")
        << "the device is emulated, so this is no GPU time\n";
  if (!options.json) {
    report << formatv(
        "median {0:F3} ms, fastest {1:F3} ms of {2} runs on {3} "
        "({4}{5})\n",
        median, times->front(), runs, device.name, layer.getTarget(),
        isOnCPU ? ", threads: " + Twine(executionOptions.threads) : "");
    return Error::success();
  }

  json::OStream out(report);
  out.object([&] {
    out.attribute("version", 1);
    out.attribute("median_ms", median);
    out.attribute("min_ms", times->front());
    out.attribute("runs", runs);
    out.attribute("tokens", bindings.tokens);
    out.attribute("threads", executionOptions.threads);
    out.attribute("target", layer.getTarget());
    out.attribute("device", StringRef(device.name));
    out.attribute("emulated", isEmulated);
    out.attribute("compile_ms", layer.getCompileMilliseconds());
    out.attribute("workspace_bytes", (*execution)->getWorkspaceBytes());
  });
  report << '\n';
  return Error::success();
}
