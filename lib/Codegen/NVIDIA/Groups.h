// Cuts a matmul stage's groups of rows into tiles, from counts on the device.

#ifndef MOE_LIB_CODEGEN_NVIDIA_GROUPS_H
#define MOE_LIB_CODEGEN_NVIDIA_GROUPS_H

#include "../Kernel.h"

namespace moe::nvidia {

/// Some of one expert's rows, as i32. There may be none, or fewer than none.
struct RowTile {
  Val expert, firstRow, rows;
};

/// The route that made both the counts and the rows of a stage, so that its
/// groups need no check; or null.
RouteOp getOwnRoute(MatmulStageOp op);

/// A warp goes through the groups, each thread a run of them, and carries some
/// values. `firstTile` counts the tiles of `height` rows in earlier groups.
Vals forEachGroup(
    Kernel &kernel, MatmulStageOp op, int height, llvm::ArrayRef<Val> initial,
    llvm::function_ref<Vals(const RowTile &group, Val firstTile, const Vals &)>
        visit);

/// Finds tile `number`. Every warp does so for itself.
RowTile findRowTile(Kernel &kernel, MatmulStageOp op, int height, Val number);

/// The most tiles there can be. The host knows no counts.
Val getMostRowTiles(Host &host, MatmulStageOp op, int height);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_GROUPS_H
