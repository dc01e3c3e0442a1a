// The work of --benchmark.

#ifndef MOE_TOOLS_RUN_BENCHMARK_H
#define MOE_TOOLS_RUN_BENCHMARK_H

#include "Execution.h"

namespace moe {

struct BenchmarkOptions {
  /// The number of timed runs, or 0 for a fixed time of them.
  unsigned repeat;
  bool json;
};

/// Times `layer` and writes the figures to `report`.
llvm::Error runBenchmark(const Layer &layer, const Bindings &bindings,
                         const ExecutionOptions &executionOptions,
                         const BenchmarkOptions &options,
                         llvm::raw_ostream &report);

} // namespace moe

#endif // MOE_TOOLS_RUN_BENCHMARK_H
