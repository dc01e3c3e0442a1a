// The work of --tune.

#ifndef MOE_TOOLS_RUN_TUNE_H
#define MOE_TOOLS_RUN_TUNE_H

#include "Benchmark.h"

namespace moe {

struct TuneOptions {
  /// The tuning file.
  std::string path;
  /// What to compile the layer's source for.
  std::string target;
  std::vector<std::string> excludedPlans;
  /// Whether the tuned layer has to match the reference.
  bool check;
  BenchmarkOptions benchmark;
};

/// Finds the best plans for `layer`, reports them and adds them to the file.
llvm::Error tune(const Layer &layer, const Bindings &bindings,
                 ExecutionOptions executionOptions, const TuneOptions &options);

} // namespace moe

#endif // MOE_TOOLS_RUN_TUNE_H
