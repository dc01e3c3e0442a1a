// One stage's tiles on their way through the ring: loads, and then wgmma.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_PRODUCT_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_PRODUCT_H

#include "../DeviceKernel.h"
#include "../Groups.h"
#include "Plan.h"
#include "Ring.h"

namespace moe::nvidia::hopper {

/// The warps that copy rows, which are the first of a block.
inline constexpr int copyingWarps = 2;

/// The rows of a chained stage, which stay in shared memory.
struct KeptRows {
  /// The slab that holds `column`, from a tile's `row` on.
  Ptr at(Val row, Val column) const {
    return data + (column / side * rows + row) * side;
  }

  Ptr data;
  int rows;
};

class Product {
public:
  Product(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
          const Ring &ring, std::optional<KeptRows> kept = std::nullopt);

  /// How often the loads of rows arrive at each step, and of weights.
  int getArrivals() const {
    return (stage.copiesRows ? copyingWarps * warpSize : 1) + 1;
  }
  void prefetchMaps() const;

  // Each of these takes one tile through the ring.

  void loadWeights(Val expert, Val columnTile) const;
  void loadRows(const RowTile &tile) const;
  /// Makes the arrivals of `loadRows` for `steps` that need no rows.
  void loadNoRows(int64_t steps) const;
  /// A warpgroup multiplies `blocks` of 64 rows from `firstRow` of the tile on,
  /// or in decoding, of 64 columns. Gives the sums of one block after another.
  /// `whenStarted` runs as soon as the last wgmma is under way.
  Vals multiply(Val firstRow, int blocks,
                llvm::function_ref<void()> whenStarted = nullptr) const;
  /// For a warpgroup that has none of the tile's rows.
  void ignore() const;

  const Stage stage;
  const int64_t steps;

private:
  Val passWeights(mlir::Value weights);
  /// Calls `fill` for each step of the ring, and says which lhs it has.
  void fillSteps(
      llvm::function_ref<void(size_t lhs, Val step, Ptr buffer, Barrier full)>
          fill) const;
  Ptr getRows(Ptr buffer, int slab) const;
  Ptr getWeights(Ptr buffer, int slab) const;
  Val getDepth(Val step, int slab) const;
  void copyRows(const RowTile &tile) const;
  Vals multiplyStep(Ptr buffer, Val step, Val firstRow, int blocks,
                    const Vals &sums) const;

  DeviceKernel &kernel;
  KernelBuilder &kb;
  const Plan &plan;
  const Ring &ring;
  std::optional<KeptRows> kept;
  /// The raw columns that come from each of `weightMaps`.
  int partColumns;
  /// Those of one lhs after those of the other.
  Vals weightMaps, rowMaps;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_PRODUCT_H
