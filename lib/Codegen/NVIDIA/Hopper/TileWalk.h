// The order in which persistent blocks take a stage's tiles.
//
// Tiles of rows are numbered through all the groups and cut into panels. Within
// a panel the rows change faster than the columns, so that the blocks that run
// at one time share both operands in L2. The blocks take tiles in rotation.
//
// With waves, a panel is a wave: the same fraction of every group's tiles.
// Groups are in the order of tokens, so each wave completes a run of tokens.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_TILEWALK_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_TILEWALK_H

#include "../Groups.h"
#include "Instructions.h"
#include "Plan.h"

namespace moe::nvidia::hopper {

class TileWalk {
public:
  /// `table` is the block's shared memory for it.
  TileWalk(Kernel &kernel, const Stage &stage, const Plan &plan, Ptr table);

  static Val countWaves(Host &host, const Stage &stage, const Plan &plan);
  Val getWaves() const { return waves; }
  int64_t getColumnTiles() const { return columnTiles; }

  /// For one warp, before a barrier of the block.
  void fillTable() const;

  /// A warp visits its block's tiles. With waves it calls `afterBand` when it
  /// is through each column of tiles of each wave, numbered in order.
  void forEach(llvm::function_ref<void(const RowTile &, Val columnTile)> visit,
               llvm::function_ref<void(Val band)> afterBand = nullptr) const;

  /// A warp finds how many tokens have no rows in waves after `wave`.
  Val countCompleteTokens(Val wave, RouteOp route) const;

private:
  RowTile getGroup(Val expert) const;
  /// How many of a group's tiles are in waves before `wave`.
  Val countTilesBefore(const RowTile &group, Val wave) const;
  void numberWaves() const;
  RowTile find(Val number) const;

  Kernel &kernel;
  KernelBuilder &kb;
  mutable MatmulStageOp op;
  Warp warp;
  int height;
  int64_t experts, mostParts, columnTiles;
  bool hasWaves;
  Val waves;
  /// A part is one wave of one group. Each array has one more entry at its end.
  Ptr firstRowOfGroup, firstTileOfPart;
  /// For a deferred stage, it takes the place of `firstRowOfGroup`.
  std::optional<PartTable> deferredGroups;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_TILEWALK_H
