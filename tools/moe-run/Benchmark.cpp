// Times a layer's runs, and reports them to people or as JSON.

#include "Benchmark.h"
#include "Timer.h"

#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace moe;
using namespace std::chrono_literals;

static void printParts(const Timing &timing, raw_ostream &report) {
  for (const FunctionTiming &function : timing.functions) {
    if (timing.functions.size() > 1) {
      report << formatv("{0}: {1:F4} ms", function.name, function.median);
      if (function.savedBytes)
        report << formatv(", saves {0:F3} MB", function.savedBytes / 1e6);
      report << '\n';
    }
    for (const KernelTime &kernel : function.kernels)
      report << formatv("{0,12:F4} ms  {1}\n", kernel.milliseconds,
                        kernel.name);
  }
}

static void printTraffic(ArrayRef<Traffic> traffic, raw_ostream &report) {
  for (auto [rank, sent] : enumerate(traffic))
    report << formatv("rank {0}: {1} bytes in {2} messages, {3} control bytes "
                      "in {4}, host waits: {5}\n",
                      rank, sent.payload.bytes, sent.payload.messages,
                      sent.control.bytes, sent.control.messages,
                      sent.hostWaits);
}

static void writeRanks(const Grid &grid, ArrayRef<Traffic> traffic,
                       json::OStream &out) {
  out.attribute("ranks", grid.countRanks());
  out.attribute("grid", json::Object{{"expert", grid.expert},
                                     {"tensor", grid.tensor},
                                     {"sequence", bool(grid.sequence)}});
  out.attributeArray("traffic", [&] {
    for (const Traffic &sent : traffic)
      out.value(json::Object{{"payload_bytes", sent.payload.bytes},
                             {"payload_messages", sent.payload.messages},
                             {"control_bytes", sent.control.bytes},
                             {"control_messages", sent.control.messages},
                             {"host_waits", sent.hostWaits}});
  });
}

Error moe::runBenchmark(const Layer &layer, const Bindings &bindings,
                        const ExecutionOptions &executionOptions,
                        const BenchmarkOptions &options, raw_ostream &report) {
  auto timer = Timer::create(layer.getDevice(),
                             {options.repeat, 1s, executionOptions.threads});
  if (!timer)
    return timer.takeError();
  auto execution = Execution::prepare(layer, bindings, executionOptions);
  if (!execution)
    return execution.takeError();
  Expected<Traffic> sent = (*execution)->countTraffic();
  if (!sent)
    return sent.takeError();
  Expected<std::vector<Traffic>> traffic = layer.getTeam().share(*sent);
  if (!traffic)
    return traffic.takeError();
  Expected<Timing> timing = timer->measure(**execution);
  if (!timing)
    return timing.takeError();

  if (!options.json) {
    report << formatv(
        "median {0:F4} ms, fastest {1:F4} ms of {2} runs on {3} ({4}",
        timing->median, timing->fastest, timing->runs, timer->getDeviceName(),
        layer.getTarget());
    if (timing->hasKernels)
      report << (executionOptions.graph ? ", as a graph)\n" : ")\n");
    else
      report << ", threads: " << executionOptions.threads << ")\n";
    printParts(*timing, report);
    if (traffic->size() > 1)
      printTraffic(*traffic, report);
    return Error::success();
  }

  json::OStream out(report);
  out.object([&] {
    out.attribute("version", 1);
    timing->writeAttributes(out);
    out.attribute("graph", executionOptions.graph);
    out.attribute("tokens", bindings.tokens);
    out.attribute("threads", executionOptions.threads);
    out.attribute("target", layer.getTarget());
    out.attribute("device", timer->getDeviceName());
    out.attribute("emulated", timer->isEmulated());
    out.attribute("compile_ms", layer.getCompileMilliseconds());
    out.attribute("workspace_bytes", (*execution)->getWorkspaceBytes());
    uint64_t savedBytes = 0;
    for (const FunctionTiming &function : timing->functions)
      savedBytes += function.savedBytes;
    out.attribute("saved_bytes", savedBytes);
    writeRanks(layer.getGrid(), *traffic, out);
  });
  report << '\n';
  return Error::success();
}
