// How an outer product runs on a GPU, as plain numbers.
//
// A tile is a rectangle of one expert's matrix, and its depth is that expert's
// rows, which are the *terms* of the sums. If the tiles are too few to fill a
// GPU, each group's terms are cut into equal *parts*. Their f32 sums go to
// scratch memory, and a second kernel adds them in order.

#ifndef MOE_LIB_CODEGEN_NVIDIA_OUTERPLAN_H
#define MOE_LIB_CODEGEN_NVIDIA_OUTERPLAN_H

#include "Groups.h"
#include "MatmulPlan.h"
#include "moe/Codegen/Target.h"

namespace moe::nvidia {

/// One part of a tile, as i32.
struct OuterTile {
  Val getFirstColumn(Side side) const { return side == Side::Lhs ? top : left; }

  RowTile terms;
  Val part;
  /// Its corner in the expert's matrix.
  Val top, left;
};

struct OuterPlan {
  OuterPlan(OuterProductOp op, const Target &target);

  /// The columns that a tile takes of one operand.
  int getColumns(Side side) const {
    return side == Side::Lhs ? tile.rows : tile.columns;
  }
  int64_t countTiles() const { return rowTiles * columnTiles; }
  int64_t countElements() const { return experts * height * width; }

  /// It depends on the shapes alone, so that every run has the same bits.
  Val countParts(Host &host) const;
  Val getScratchBytes(Host &host) const;
  /// The scratch memory is a counter, and then the parts' sums.
  Ptr getPartialSums(Host &host) const;

  /// The parts of tiles are numbered through all the groups. Given one, `find`
  /// is asked for the group that comes at some place in that order.
  OuterTile locate(Val number, Val parts,
                   llvm::function_ref<RowTile(Val place)> find) const;

  mutable OuterProductOp op;
  int64_t experts, height, width;
  /// The one 16-bit type of both operands; or null, for f32 multiply-adds.
  mlir::Type tensorCoreElement;
  /// Why Hopper's kernel cannot run it; or empty.
  std::string obstacle;
  bool usesWgmma;
  TilePlan tile;
  int64_t rowTiles, columnTiles, mostParts;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_OUTERPLAN_H
