// An epilogue on sums in shared memory. Whichever threads made the sums, it
// reads its inputs and writes its result in whole runs of each row.

#ifndef MOE_LIB_CODEGEN_NVIDIA_STAGEDSUMS_H
#define MOE_LIB_CODEGEN_NVIDIA_STAGEDSUMS_H

#include "Groups.h"
#include "Instructions.h"

namespace moe::nvidia {

/// Adds the lanes of `values`, and then each run of `threads` threads, as the
/// tree ((a + b) + (c + d)) + ..., which is the same for any number of lanes.
Val sumNeighbours(const Warp &warp, Val values, int threads);

/// Rows of f32 sums. Each has `columns` for one product and then for the next,
/// or the two products `interleaved`.
struct StagedSums {
  Ptr at(Val row, Val rawColumn) const {
    return data + (row * pitch + rawColumn);
  }
  /// Writes the results at `place`. This is `thread` of the `threads` that do.
  /// Row sums need whole warps, and `columns` in whole runs of those sums.
  void finish(Kernel &kernel, MatmulStageOp op, const RowTile &place,
              Val firstColumn, Val thread, int threads) const;

  Ptr data;
  int pitch, columns;
  bool interleaved;
  int mostLanes = 8;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_STAGEDSUMS_H
