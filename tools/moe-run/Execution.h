// A layer with its arguments, results and workspace in place on its device.

#ifndef MOE_TOOLS_RUN_EXECUTION_H
#define MOE_TOOLS_RUN_EXECUTION_H

#include "Loader.h"

namespace moe {

struct ExecutionOptions {
  int threads;
  /// Leaves the weights in the plain layout.
  bool inPlace;
  /// Fills the results and the workspace with 0xFF before the first run.
  bool poison;
};

class Execution {
public:
  /// Both `layer` and `bindings` must outlive the execution.
  static llvm::Expected<std::unique_ptr<Execution>>
  prepare(const Layer &layer, const Bindings &bindings,
          const ExecutionOptions &options);

  /// Runs once and waits. Returns the milliseconds that it took.
  llvm::Expected<double> run();

  /// Gives each random activation values that it has not had before.
  llvm::Error redrawActivations();

  uint64_t getWorkspaceBytes() const { return call.workspaceBytes; }

  /// Returns the last run's results, in host memory. No run may follow.
  llvm::Expected<Tensors> takeResults();

private:
  Execution(const Layer &layer, const Bindings &bindings, int threads)
      : layer(layer), bindings(bindings.arguments), loader(threads),
        call{.threads = threads} {}

  llvm::Error planTensors(bool inPlace);
  llvm::Error allocate(bool poison);
  llvm::Error loadArgument(size_t index);
  /// Points `call` at the tensors as they are now.
  void updateCall();

  const Layer &layer;
  std::vector<Binding> bindings;
  Loader loader;
  Tensors arguments, results;
  std::optional<Tensor> workspace;
  std::vector<DLTensor> argumentViews, resultViews;
  MoeCall call;
};

/// Runs `layer` once, and frees all but its results.
llvm::Expected<Tensors> runOnce(const Layer &layer, const Bindings &bindings,
                                const ExecutionOptions &options);

} // namespace moe

#endif // MOE_TOOLS_RUN_EXECUTION_H
