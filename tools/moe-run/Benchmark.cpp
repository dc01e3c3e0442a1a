// Times a layer's runs, and reports them to people or as JSON.

#include "Benchmark.h"
#include "Timer.h"

#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace moe;
using namespace std::chrono_literals;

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
  Expected<Timing> timing = timer->measure(**execution);
  if (!timing)
    return timing.takeError();

  if (!options.json) {
    report << formatv(
        "median {0:F4} ms, fastest {1:F4} ms of {2} runs on {3} ({4}",
        timing->median, timing->fastest, timing->runs, timer->getDeviceName(),
        layer.getTarget());
    if (!timing->kernels) {
      report << ", threads: " << executionOptions.threads << ")\n";
      return Error::success();
    }
    report << (executionOptions.graph ? ", as a graph)\n" : ")\n");
    for (const KernelTime &kernel : *timing->kernels)
      report << formatv("{0,12:F4} ms  {1}\n", kernel.milliseconds,
                        kernel.name);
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
  });
  report << '\n';
  return Error::success();
}
