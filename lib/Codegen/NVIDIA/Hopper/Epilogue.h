// Turns wgmma's sums into a stage's results.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUE_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUE_H

#include "EpilogueInputs.h"
#include "ResultWriter.h"

namespace moe::nvidia::hopper {

/// A warp's share of a tile: 16 rows in each of its warpgroup's blocks of 64.
struct WarpTile {
  /// It may have no live rows.
  Run getRun(Val block, Val run) const {
    Val own = firstRow + block * side;
    return {{tile.expert, tile.firstRow + own, min(tile.rows - own, warpRows)},
            own,
            firstColumn + run * side};
  }

  RowTile tile;
  Val firstRow; ///< Within the tile.
  Val firstColumn;
};

/// The parts of shared memory that belong to one warp.
struct WarpMemory {
  Staging staging;
  Ptr inputs;
  Barrier inputsArrived;
};

class Epilogue {
public:
  Epilogue(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
           const SharedLayout &layout, const WarpMemory &memory,
           std::optional<KeptRows> kept = std::nullopt);

  /// Each warp finishes its rows by itself. Their inputs are on their way while
  /// `multiply` makes the sums of all the blocks.
  void finishRows(const WarpTile &share,
                  llvm::function_ref<Vals()> multiply) const;

  /// For decoding, where each warp of warpgroup `group` has some columns.
  void finishTransposed(llvm::ArrayRef<Val> sums, const RowTile &rows,
                        Val firstColumn, Val group) const;

private:
  /// Takes the block, the number of the run in it, and each product's sums.
  using RunVisitor = llvm::function_ref<void(Val, Val, llvm::ArrayRef<Val>)>;

  void forEachRun(llvm::ArrayRef<Val> sums, RunVisitor visit) const;
  Val isLive(const Run &run) const;
  void request(const WarpTile &share, Val block, Val number) const;
  Vals evaluate(size_t piece, llvm::ArrayRef<Val> sums,
                llvm::ArrayRef<Vals> fetched, const Run &run) const;
  void finishInRegisters(const WarpTile &share,
                         llvm::function_ref<Vals()> multiply) const;
  void finishStaged(llvm::ArrayRef<Val> sums, const Run &first) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const Stage &stage;
  const Plan &plan;
  const SharedLayout &layout;
  Warp warp;
  Ptr staging;
  /// A warp has this many blocks, and runs in each.
  int blocks, runs;
  /// For an epilogue in registers.
  std::optional<EpilogueInputs> inputs;
  std::optional<ResultWriter> writer;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUE_H
