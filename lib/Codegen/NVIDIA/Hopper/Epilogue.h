// Turns wgmma's sums into a stage's result.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUE_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUE_H

#include "../SharedTile.h"
#include "Product.h"

namespace moe::nvidia::hopper {

/// A warp's sums for 16 rows of a tile, of which `rows.rows` are live.
struct WarpSums {
  llvm::ArrayRef<Val> sums;
  RowTile rows;
  Val firstColumn;
};

/// Runs the epilogue in registers, and leaves the result in `kept` from
/// `firstRow` on.
void keepResult(Kernel &kernel, const Stage &stage, const WarpSums &tile,
                const KeptRows &kept, Val firstRow);

/// Writes a stage's result to global memory.
class ResultWriter {
public:
  ResultWriter(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
               int stagingBytes);

  /// Each warp writes its rows by itself, through its own `staging`. Whole
  /// boxes are still on their way when this returns.
  void writeRows(const WarpSums &tile, Ptr staging) const;

  /// For decoding, where each warp of warpgroup `group` has some columns.
  void writeTransposed(llvm::ArrayRef<Val> sums, const RowTile &rows,
                       Val firstColumn, Val group, Ptr staging) const;

private:
  void storeSlab(const SharedTile &slab, const RowTile &rows, Val column) const;
  void writeStaged(const WarpSums &tile, Ptr staging) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const Stage stage;
  const Plan &plan;
  Warp warp;
  int boxes;
  /// Which of a warp's boxes it fills next.
  Ptr nextBox;
  Val resultMap;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUE_H
