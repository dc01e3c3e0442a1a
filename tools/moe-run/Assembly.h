// A whole result, put together from what the ranks hold of it.

#ifndef MOE_TOOLS_RUN_ASSEMBLY_H
#define MOE_TOOLS_RUN_ASSEMBLY_H

#include "Slice.h"

namespace moe {

class Assembly {
public:
  /// Allocates a host tensor of the shape `whole`.
  static llvm::Expected<Assembly> create(DType dtype,
                                         llvm::ArrayRef<int64_t> whole,
                                         const MoePlacement &placement,
                                         const Grid &grid);

  /// Whether `rank` is the first to hold its piece. Others are ignored.
  static bool needs(int rank, const MoePlacement &placement, const Grid &grid);

  /// Pieces come in the order of the ranks.
  llvm::Error add(int rank, llvm::StringRef piece);
  /// A sum is rounded only here.
  llvm::Expected<Tensor> finish() &&;

private:
  Assembly(DType dtype, Tensor whole, const MoePlacement &placement,
           const Grid &grid)
      : dtype(dtype), whole(std::move(whole)), placement(placement),
        grid(grid) {}

  DType dtype;
  /// A sum of 16-bit floats is kept in f32.
  Tensor whole;
  MoePlacement placement;
  Grid grid;
  int64_t rowsAdded = 0;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_ASSEMBLY_H
