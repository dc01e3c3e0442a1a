// A matrix in shared memory, and how a block's threads fill it.

#ifndef MOE_LIB_CODEGEN_NVIDIA_SHAREDTILE_H
#define MOE_LIB_CODEGEN_NVIDIA_SHAREDTILE_H

#include "../Kernel.h"

namespace moe::nvidia {

/// Rows are made of 16-byte chunks, permuted so that the same chunk of eight
/// neighbouring rows covers all banks. With 128-byte rows, chunk c of row r is
/// stored at c ^ (r % 8); with 64-byte rows, at c ^ (r / 2 % 4).
struct SharedTile {
  static constexpr int chunkBytes = 16;

  int getChunkElements() const {
    return chunkBytes / int(sizeOf(data.element));
  }
  int64_t getBytes() const { return sizeOf(data.element) * rows * columns; }
  Ptr at(Val row, Val column) const;
  SharedTile movedBy(Val bytes) const {
    return {data.plusBytes(bytes), rows, columns};
  }

  Ptr data;
  int rows, columns;
};

/// Deals the chunks of a rectangle to a block's threads. Each thread has one
/// chunk, at the same place, in each of several rows.
class TileCopy {
public:
  TileCopy(KernelBuilder &kb, mlir::Type element, int rows, int columns,
           int threads);

  /// This thread's rows of the rectangle.
  llvm::ArrayRef<Val> getRows() const { return rows; }
  /// The first column of its chunk in each.
  Val getColumn() const { return column; }

  /// One of those rows in global memory, from the rectangle's first column.
  struct Source {
    Ptr start;
    Val valid;
  };
  struct Columns {
    /// Those from here on become zero, as do rows that are not valid.
    std::optional<Val> limit;
    int64_t stride;
    /// In bytes, of every start and of the limit.
    int64_t alignment;
  };
  /// Those of `tensor` from `first` on, which is a multiple of `tileSize`. With
  /// a `scale`, that many tensors are interleaved and are copied as one.
  static Columns getColumns(const TensorRef &tensor, Val first, int tileSize,
                            int scale = 1);

  /// Starts to fill the rectangle of `tile` whose corner is given. Weakly
  /// aligned sources are copied at once, by plain loads and stores.
  void start(const SharedTile &tile, int firstRow, int firstColumn,
             llvm::ArrayRef<Source> sources, const Columns &columns) const;

private:
  KernelBuilder &kb;
  Vals rows;
  int rowStep;
  Val column, isActive = 1;
};

/// Runs `steps` steps with `stages` buffers: `load` starts to fill one, and
/// `use` reads it `stages` - 1 steps later.
Vals pipeline(KernelBuilder &kb, Val steps, int stages, const Vals &initial,
              llvm::function_ref<void(Val step, Val buffer)> load,
              llvm::function_ref<Vals(Val step, Val buffer, Vals)> use);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_SHAREDTILE_H
