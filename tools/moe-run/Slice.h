// The part of a tensor that one rank holds.

#ifndef MOE_TOOLS_RUN_SLICE_H
#define MOE_TOOLS_RUN_SLICE_H

#include "../moe-compile/Grid.h"
#include "Tensor.h"

namespace moe {

inline constexpr MoePlacement wholePlacement{MoeHoldsWhole, -1, -1, 1};

/// Numbers from `first` on.
struct Range {
  int64_t first, count;
};

class Slice {
public:
  /// What `rank` holds of a tensor of the shape `whole`. `rows` are its rows of
  /// `tokens`. A `local` tensor has a first axis of shards.
  Slice(llvm::ArrayRef<int64_t> whole, const MoePlacement &placement,
        const Grid &grid, int rank, Range rows);

  Shape getShape() const;

  /// Cuts the slice's elements `own` into runs that are unbroken in the whole,
  /// and visits each with its distance from the first of `own`.
  llvm::Error
  forEachRun(Range own,
             llvm::function_ref<llvm::Error(int64_t, Range)> visit) const;

private:
  /// The slice has the indices `kept`, `blocks` times and `spacing` apart.
  struct Axis {
    int64_t size, blocks, spacing;
    Range kept;
  };

  llvm::SmallVector<Axis, 4> axes;
};

/// Undoes the cuts that leave a rank the shape `own`. A dynamic size stays so.
Shape getWholeShape(llvm::ArrayRef<int64_t> own, const MoePlacement &placement,
                    const Grid &grid);

} // namespace moe

#endif // MOE_TOOLS_RUN_SLICE_H
