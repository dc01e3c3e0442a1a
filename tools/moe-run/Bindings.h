// Where each argument's values come from: a file, or a random generator.

#ifndef MOE_TOOLS_RUN_BINDINGS_H
#define MOE_TOOLS_RUN_BINDINGS_H

#include "Layer.h"
#include "RandomValues.h"

#include "moe/Checkpoint/Checkpoint.h"

namespace moe {

/// One argument. It holds no values, and gives the same ones each time.
struct Binding {
  /// Writes `count` elements, from number `first` on. Thread-safe.
  llvm::Error read(int64_t first, int64_t count, void *out) const;

  std::string name;
  DType dtype;
  Shape shape;
  bool isActivation;
  /// Exactly one of these is set.
  std::optional<StoredTensor> stored;
  std::optional<RandomValues> random;
  /// In host memory, as an earlier function gave it.
  const Tensor *saved = nullptr;
};

struct Bindings {
  /// The shape in which to save a result that the module gave as `shape`.
  Shape restoreBatch(const MoeTensorInfo &result,
                     llvm::ArrayRef<int64_t> shape) const;

  /// The arguments on the host, in the plain layout and not yet allocated.
  Tensors plan() const;

  std::vector<Binding> arguments;
  /// The rows of the first argument that has a dynamic number of them.
  std::optional<int64_t> tokens;
  /// The leading sizes, such as [batch, sequence], that a file had for rows.
  Shape batch;
};

struct BindingOptions {
  /// Each may be empty.
  std::string inputs, weights;
  /// Whether what no file holds is generated.
  bool random;
  std::optional<int64_t> tokens;
  uint64_t seed;
};

/// Finds every argument and checks its type and shape, reading no values.
llvm::Expected<Bindings> bindArguments(const Layer &layer,
                                       const BindingOptions &options);

} // namespace moe

#endif // MOE_TOOLS_RUN_BINDINGS_H
