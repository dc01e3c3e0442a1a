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
  /// By default, enough for any routing.
  std::optional<int64_t> receiveRows;
};

struct KernelTime {
  std::string name;
  double milliseconds;
};

/// A MoeEvent that owns its parts.
struct Event {
  std::string name;
  int track;
  double start, end;
  uint64_t bytes;
  std::vector<int32_t> counts;
};

/// What one rank sent to the others, and how often it waited for them.
struct Traffic {
  MoeTraffic payload, control;
  uint64_t hostWaits;
};

/// With several ranks, whatever prepares or runs is collective.
class Execution {
public:
  /// Loads this rank's part of the whole `bindings`. Both they and `layer` must
  /// outlive the execution.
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
  /// Runs once, on all ranks together, and waits.
  llvm::Error runAndWait(bool usesGraphs = true);
  /// Runs once and waits. Returns the milliseconds that it took.
  llvm::Expected<double> run();
  /// The same for one function, on the saved tensors that earlier runs left.
  llvm::Expected<double> runFunction(size_t function);
  /// Runs one function on CUDA, timing each kernel.
  llvm::Expected<std::vector<KernelTime>> profile(size_t function);

  /// Runs one function, and tells what ran when.
  llvm::Expected<std::vector<Event>> trace(size_t function);
  /// That of a run which is not the first, and is no graph.
  llvm::Expected<Traffic> countTraffic();

  /// Gives each random activation values that it has not had before, unless a
  /// GPU would have to wait long for them.
  llvm::Error redrawActivations();

  const Step &getStep() const { return layer->getStep(); }
  Team &getTeam() const { return layer->getTeam(); }
  uint64_t getWorkspaceBytes() const { return workspace->getNumBytes(); }
  /// What `function` saves for later ones.
  uint64_t getSavedBytes(size_t function) const;

  /// Runs once, and returns this rank's results in host memory. With several
  /// ranks the saved ones have no data. On the CPU, no run may follow.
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
      : layer(&layer), options(options), wholeBindings(bindings),
        bindings(cutBindings()), loader(options.threads) {}

  std::vector<Binding> cutBindings() const {
    return wholeBindings.cut(layer->getGrid(), getTeam().getRank()).arguments;
  }
  void planArguments();
  llvm::Expected<int64_t> findWorstReceiveRows();
  /// Sizes the results and the workspace, and returns those that need memory.
  llvm::Expected<llvm::SmallVector<Tensor *>> plan(int64_t receiveRows);
  /// Sizes and allocates the results and the workspace, along with `others`.
  llvm::Error prepareCalls(llvm::MutableArrayRef<Tensor> others);
  llvm::Error captureGraphs();
  llvm::Error loadArgument(size_t index);
  /// The tensor whose memory holds a result.
  Tensor &getResult(size_t index);
  /// Makes the calls anew, for the tensors as they are now.
  void updateCalls();
  MoeStatus launch(llvm::ArrayRef<Call> some, bool usesGraphs = true);
  llvm::Expected<double> time(llvm::ArrayRef<Call> some);
  /// Waits for the device.
  llvm::Error checkFaults() const;

  const Layer *layer;
  ExecutionOptions options;
  const Bindings &wholeBindings;
  std::vector<Binding> bindings;
  /// The arguments that no longer have their first values.
  llvm::SmallSetVector<size_t, 4> changed;
  Loader loader;
  Tensors arguments, results;
  std::optional<Tensor> workspace;
  int64_t receiveRows = 0;
  std::vector<Call> calls;
};

/// Runs `layer` once, and frees all but its results.
llvm::Expected<Tensors> runOnce(const Layer &layer, const Bindings &bindings,
                                const ExecutionOptions &options);

} // namespace moe

#endif // MOE_TOOLS_RUN_EXECUTION_H
