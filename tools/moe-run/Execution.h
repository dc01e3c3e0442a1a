// A step with its arguments, results and workspace in place on its device.

#ifndef MOE_TOOLS_RUN_EXECUTION_H
#define MOE_TOOLS_RUN_EXECUTION_H

#include "Loader.h"

#include "llvm/ADT/SetVector.h"

namespace moe {

struct ExecutionOptions {
  int threads;
  /// Leaves the weights in the plain layout, as a step of several functions
  /// always does.
  bool inPlace;
  /// Fills the results and the workspace with 0xFF before the first run.
  bool poison;
  /// Each run replays a CUDA graph of each call.
  bool graph;
};

struct KernelTime {
  std::string name;
  double milliseconds;
};

class Execution {
public:
  /// Both `layer` and `bindings` must outlive the execution.
  static llvm::Expected<std::unique_ptr<Execution>>
  prepare(const Layer &layer, const Bindings &bindings,
          const ExecutionOptions &options);

  /// Starts afresh with another CUDA layer, on the arguments that are loaded.
  /// `sibling` may use no more of them, and must outlive its runs.
  llvm::Error switchTo(const Layer &sibling);
  /// Goes back to the state before the first run, but for the workspace.
  llvm::Error rewind();

  /// Runs once, and on CUDA does not wait.
  llvm::Error enqueue();
  /// Runs once and waits. Returns the milliseconds that it took.
  llvm::Expected<double> run();
  /// The same for one function, on the saved tensors that earlier runs left.
  llvm::Expected<double> runFunction(size_t function);
  /// Runs one function on CUDA, timing each kernel.
  llvm::Expected<std::vector<KernelTime>> profile(size_t function);

  /// Gives each random activation values that it has not had before, unless a
  /// GPU would have to wait long for them.
  llvm::Error redrawActivations();

  const Step &getStep() const { return layer->getStep(); }
  uint64_t getWorkspaceBytes() const { return workspace->getNumBytes(); }
  /// What `function` saves for later ones.
  uint64_t getSavedBytes(size_t function) const;

  /// Runs once, and returns the results, saved ones too, in host memory. On the
  /// CPU, no run may follow.
  llvm::Expected<Tensors> runForResults();

private:
  struct Call {
    const MoeFunction *function;
    std::vector<DLTensor> arguments, results;
    MoeCall call;
    std::unique_ptr<MoeGraph, void (*)(MoeGraph *)> graph{nullptr,
                                                          moeGraphDestroy};
  };

  Execution(const Layer &layer, const Bindings &bindings,
            const ExecutionOptions &options)
      : layer(&layer), options(options), firstBindings(bindings.arguments),
        bindings(bindings.arguments), loader(options.threads) {}

  void planArguments();
  /// Sizes and allocates the results and the workspace, along with `others`.
  llvm::Error prepareCalls(llvm::MutableArrayRef<Tensor> others);
  llvm::Error loadArgument(size_t index);
  /// The tensor whose memory holds a result.
  Tensor &getResult(size_t index);
  /// Makes the calls anew, for the tensors as they are now.
  void updateCalls();
  MoeStatus launch(llvm::ArrayRef<Call> some);
  llvm::Expected<double> time(llvm::ArrayRef<Call> some);
  llvm::Error checkFaults() const;

  const Layer *layer;
  ExecutionOptions options;
  llvm::ArrayRef<Binding> firstBindings;
  std::vector<Binding> bindings;
  /// The arguments that no longer have their first values.
  llvm::SmallSetVector<size_t, 4> changed;
  Loader loader;
  Tensors arguments, results;
  std::optional<Tensor> workspace;
  std::vector<Call> calls;
};

/// Runs `layer` once, and frees all but its results.
llvm::Expected<Tensors> runOnce(const Layer &layer, const Bindings &bindings,
                                const ExecutionOptions &options);

} // namespace moe

#endif // MOE_TOOLS_RUN_EXECUTION_H
