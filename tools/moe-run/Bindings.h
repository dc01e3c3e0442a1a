// Where each argument's values come from: a file, or a random generator.

#ifndef MOE_TOOLS_RUN_BINDINGS_H
#define MOE_TOOLS_RUN_BINDINGS_H

#include "Layer.h"
#include "RandomValues.h"
#include "Slice.h"

#include "moe/Checkpoint/Checkpoint.h"

namespace moe {

/// One argument. It holds no values, and gives the same ones each time.
struct Binding {
  /// Writes `count` elements, from number `first` on. Thread-safe.
  llvm::Error read(int64_t first, int64_t count, void *out) const;
  /// The same, of the tensor from before it was cut.
  llvm::Error readWhole(int64_t first, int64_t count, void *out) const;

  std::string name;
  DType dtype;
  Shape shape;
  bool isActivation;
  /// Exactly one of these is set.
  std::optional<StoredTensor> stored;
  std::optional<RandomValues> random;
  /// In host memory, as an earlier function gave it.
  const Tensor *saved = nullptr;

  MoePlacement placement = wholePlacement;
  /// The rest is set by cutting.
  std::optional<Slice> slice;
  /// Of a sum that is given, one rank starts with all and the others with 0.
  bool isZero = false;
  int64_t firstToken = 0;
};

struct Bindings {
  /// The shape in which to save a result that the module gave as `shape`.
  Shape restoreBatch(const MoeTensorInfo &result,
                     llvm::ArrayRef<int64_t> shape) const;

  /// What `rank` holds of these whole arguments.
  Bindings cut(const Grid &grid, int rank) const;
  /// Those of a shard, among so many `rows` of the batch.
  Range findRows(int64_t rows, int shard) const;
  /// The placement of an argument or a result. A gradient is cut as its
  /// argument was found to be.
  MoePlacement place(const MoeTensorInfo &tensor) const;

  /// The arguments on the host, in the plain layout and not yet allocated.
  Tensors plan() const;

  std::vector<Binding> arguments;
  /// The rows of the first argument that has a dynamic number of them.
  std::optional<int64_t> tokens;
  /// The leading sizes, such as [batch, sequence], that a file had for rows.
  Shape batch;
  /// The first token of each shard, and then the number of all.
  std::vector<int64_t> shardStarts;
};

/// The product of the sizes, which saturates.
int64_t countRows(llvm::ArrayRef<int64_t> batch);

/// The first row of `shard`, if `rows` are spread evenly.
int64_t findShardStart(int64_t rows, int shard, int shards);

} // namespace moe

#endif // MOE_TOOLS_RUN_BINDINGS_H
