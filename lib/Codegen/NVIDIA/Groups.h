// Cuts a stage's groups of rows into tiles, from counts on the device.

#ifndef MOE_LIB_CODEGEN_NVIDIA_GROUPS_H
#define MOE_LIB_CODEGEN_NVIDIA_GROUPS_H

#include "../Kernel.h"

namespace moe::nvidia {

/// Some of one expert's rows, as i32. There may be none, or fewer than none.
struct RowTile {
  Val expert, firstRow, rows;
};

/// A stage's rows, and how experts share them.
struct Groups {
  Groups(MatmulStageOp op) : counts(op.getCounts()), rows(op.getResult(0)) {}
  Groups(OuterProductOp op)
      : counts(op.getCounts()), rows(op.getSummedRows()) {}

  int64_t size() const { return counts ? counts.getType().getDimSize(0) : 1; }

  /// Null if all the rows are one group.
  mlir::TypedValue<mlir::RankedTensorType> counts;
  /// A tensor with that many rows.
  mlir::Value rows;
};

/// The route that made both the counts and the rows of a stage, so that its
/// groups need no check; or null.
RouteOp getOwnRoute(Groups groups);

/// A warp goes through the groups, each thread a run of them, and carries some
/// values. `firstTile` counts the tiles of `height` rows in earlier groups.
Vals forEachGroup(
    Kernel &kernel, Groups groups, int height, llvm::ArrayRef<Val> initial,
    llvm::function_ref<Vals(const RowTile &group, Val firstTile, const Vals &)>
        visit);

/// Finds tile `number`. Every warp does so for itself.
RowTile findRowTile(Kernel &kernel, Groups groups, int height, Val number);

/// Likewise finds all the rows of one expert.
RowTile findGroup(Kernel &kernel, Groups groups, Val expert);

/// The most tiles there can be. The host knows no counts.
Val getMostRowTiles(Host &host, Groups groups, int height);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_GROUPS_H
