// Reads and writes tensors in safetensors files, and reads the folders in which
// transformers saves them. Nothing is mapped, so weights are in memory only
// where the caller puts them.

#ifndef MOE_CHECKPOINT_CHECKPOINT_H
#define MOE_CHECKPOINT_CHECKPOINT_H

#include "moe/Checkpoint/DType.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Error.h"

#include <memory>
#include <string>
#include <vector>

namespace moe {

class SafetensorsFile;

/// Writes a shape as "[2, 3]".
std::string formatShape(llvm::ArrayRef<int64_t> shape);

/// A row-major tensor on disk, possibly stacked from one tensor per expert. It
/// keeps its files open, and may outlive its checkpoint.
class StoredTensor {
public:
  DType getDType() const { return dtype; }
  llvm::ArrayRef<int64_t> getShape() const { return shape; }
  int64_t getNumElements() const { return pieceElements * pieces.size(); }

  /// Copies the `count` elements that start at element `first` to `out`, as
  /// elements of type `as`. Types that differ must satisfy `canConvert`. Any
  /// number of threads may read at once.
  llvm::Error read(int64_t first, int64_t count, DType as, void *out) const;

private:
  friend class Checkpoint;

  struct Piece {
    std::shared_ptr<const SafetensorsFile> file;
    uint64_t offset;
  };

  std::string name;
  DType dtype = DType::F32;
  llvm::SmallVector<int64_t, 4> shape;
  int64_t pieceElements = 0;
  std::vector<Piece> pieces;
};

/// A tensor's name, type and shape, without its elements.
struct TensorDescription {
  std::string name;
  DType dtype;
  llvm::SmallVector<int64_t, 4> shape;
};

/// A set of named tensors. All members are thread-safe.
class Checkpoint {
public:
  /// Opens a safetensors file, or a folder that holds `model.safetensors` or
  /// `model.safetensors.index.json`. A shard is opened only when `find` needs
  /// it, so the others may be absent.
  static llvm::Expected<Checkpoint> open(llvm::StringRef path);

  /// A checkpoint whose tensors can be found, but not read. Errors call it
  /// `name`.
  static Checkpoint describe(llvm::StringRef name,
                             llvm::ArrayRef<TensorDescription> tensors);

  /// Whether `folder` holds anything that looks like weights, in any format.
  static bool hasWeights(llvm::StringRef folder);

  Checkpoint(Checkpoint &&);
  Checkpoint &operator=(Checkpoint &&);
  ~Checkpoint();

  /// The name of every stored tensor, sorted.
  llvm::ArrayRef<std::string> getNames() const;

  /// Whether `name` is listed, with 0 for any `{}`. Opens no shard.
  bool contains(llvm::StringRef name) const;

  /// Finds a tensor. A `{}` in `name` stands for the numbers 0, 1, ... up to
  /// the highest stored, and those tensors are stacked along a new first axis.
  llvm::Expected<StoredTensor> find(llvm::StringRef name) const;

private:
  struct Impl;
  explicit Checkpoint(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl;
};

/// A row-major tensor in memory.
struct NamedTensor {
  std::string name;
  DType dtype;
  llvm::SmallVector<int64_t, 4> shape;
  const void *data;
};

/// Writes a safetensors file, whole or not at all.
llvm::Error writeSafetensors(llvm::StringRef path,
                             llvm::ArrayRef<NamedTensor> tensors);

} // namespace moe

#endif // MOE_CHECKPOINT_CHECKPOINT_H
