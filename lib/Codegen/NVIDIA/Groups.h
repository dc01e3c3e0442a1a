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

/// Where the rows of `host.part` lie in each group. A small launch writes
/// it to the scratch memory before the stage's own kernel.
class PartTable {
public:
  explicit PartTable(Kernel &kernel);
  /// Nothing if the stage runs whole.
  static std::optional<PartTable> find(Kernel &kernel);

  static int64_t getBytes(Groups groups) { return groups.size() * entryBytes; }
  RowTile load(Val expert) const;
  void store(const RowTile &rows) const;

private:
  static constexpr int64_t entryBytes = 8;
  Ptr entries;
};

/// The route that made both the counts and the rows of a stage, so that its
/// groups need no check; or null.
RouteOp getOwnRoute(Groups groups);

using GroupVisitor =
    llvm::function_ref<Vals(const RowTile &group, Val firstTile, const Vals &)>;

/// A warp goes through the groups, each thread a run of them, and carries some
/// values. `firstTile` counts the tiles of `height` rows in earlier groups. It
/// sees only the rows of `host.part`, if there is one.
Vals forEachGroup(Kernel &kernel, Groups groups, int height,
                  llvm::ArrayRef<Val> initial, GroupVisitor visit);

/// Finds tile `number`. Every warp does so for itself.
RowTile findRowTile(Kernel &kernel, Groups groups, int height, Val number);

/// Likewise finds all the rows of one expert, whatever the part.
RowTile findGroup(Kernel &kernel, Groups groups, Val expert);

/// The most tiles there can be in this run. The host knows no counts.
Val getMostRowTiles(Host &host, MatmulStageOp op, int height);

/// The same if the routes are as sparse as their hint says, and even over the
/// experts inside and outside the part.
Val getLikelyRowTiles(Host &host, MatmulStageOp op, int height);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_GROUPS_H
