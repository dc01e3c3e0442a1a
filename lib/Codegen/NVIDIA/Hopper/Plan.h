// How a matmul stage runs on Hopper, as plain numbers.
//
// Each multiprocessor has one block, which goes through many tiles. Its first
// warpgroup fills a ring in shared memory, and the next ones multiply. Columns
// are raw, as in MatmulPlan.h.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_PLAN_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_PLAN_H

#include "Stage.h"

namespace moe::nvidia::hopper {

/// wgmma's rows, and the depth and the 16-bit elements in a row of a slab.
inline constexpr int side = 64;
inline constexpr int slabRowBytes = 128;
/// A warp's share of wgmma's rows.
inline constexpr int warpRows = 16;

struct Plan {
  enum Style {
    /// The kernel for every GPU, which chooses its own tiles.
    General,
    /// One warpgroup, with the weights as wgmma's rows. It takes half of a
    /// multiprocessor, so that the next kernel can already fetch its weights.
    Decode,
    /// Two warpgroups take half of each tile's rows.
    Cooperative,
    /// They take alternate tiles: one multiplies while the other finishes.
    PingPong
  };

  /// Such as "pingpong 128x128 summed=32768".
  std::string getName() const;
  static std::optional<Plan> parse(llvm::StringRef name);
  /// The plans worth trying on `stage`, of which the general one is last.
  static std::vector<Plan> listFor(const Stage &stage);

  bool fits(const Stage &stage) const;
  bool operator==(const Plan &) const = default;

  int getConsumers() const { return style == Decode ? 1 : 2; }
  /// The blocks of 64 rows that a warpgroup has of a tile, unless it decodes.
  int getBlocks() const { return style == PingPong ? rows / side : 1; }
  /// For each thread.
  int countSums() const { return getBlocks() * columns / 2; }
  int getResultColumns(const Stage &stage) const {
    return columns / int(stage.products);
  }
  int64_t getColumnTiles(const Stage &stage) const;
  /// The slabs of depth in a step of the ring.
  int getSlabs() const { return style == Decode && columns == side ? 2 : 1; }
  /// For one lhs, and for all.
  int64_t getLhsSteps(const Stage &stage) const;
  int64_t getSteps(const Stage &stage) const {
    return getLhsSteps(stage) * int64_t(stage.allLhs.size());
  }
  /// A slab of rows and, after it, one of weights.
  int getSlabBytes() const { return (rows + columns) * slabRowBytes; }
  /// Of the sums that decoding stages; the padding spreads them over the banks.
  int getTransposedPitch() const { return columns + 4; }
  int64_t getMostWaves(const Stage &stage) const {
    return waveRows ? mostGroups / stage.experts : 1;
  }

  Style style = General;
  int rows = 0, columns = 0;
  /// A tile's rows go on through the next matmul without leaving the chip.
  bool chained = false;
  /// If not 0, the kernel also does the combine. It takes about this many rows
  /// at a time and a band of their columns, which it sums from L2.
  int64_t waveRows = 0;
};

/// The offsets of the parts of a block's shared memory.
struct SharedLayout {
  SharedLayout(const Stage &stage, const Plan &plan);

  static constexpr int boxBytes = warpRows * slabRowBytes;

  int getStagedPitch() const { return stagedColumns + 8; }

  int stages; ///< Of the ring, which comes first.
  int64_t kept, inputs, staging, barriers, inputBarriers, table, end;
  /// Each warp's share of `inputs`.
  int inputBytes;
  /// Each warp's share of `staging`; for decoding, all of it.
  int stagingBytes;
  /// The boxes that it fills together: one, or all those of a run of columns.
  int batch = 1;
  /// The raw columns of the sums that a warp stages at once.
  int stagedColumns = 32;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_PLAN_H
