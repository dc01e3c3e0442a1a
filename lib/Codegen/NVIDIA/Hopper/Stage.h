// What Hopper's kernels can do with a matmul stage and the stage after it.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_STAGE_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_STAGE_H

#include "../MatmulPlan.h"

namespace moe::nvidia::hopper {

/// A block keeps a table of this many groups of rows, at most.
inline constexpr int64_t mostGroups = 1024;

struct Stage : MatmulPlan {
  explicit Stage(MatmulStageOp op);

  /// Stages with one description can have the same plans, at the same cost.
  std::string describe() const;

  /// The next stage, if it multiplies this one's result and nothing else reads
  /// that, so that it can stay on chip.
  std::optional<Stage> getChainable() const;
  /// The next stage, if it alone reads this one's result, and reads a token's
  /// rows only for that token and column, as a combine does.
  RowStageOp getSummable() const;

  mutable MatmulStageOp op;
  mlir::Type result;
  /// Why only the general kernel can run it; or empty.
  std::string obstacle;
  /// Threads copy its rows, which are gathered or have a caller's stride.
  bool copiesRows;
  /// The epilogue's arithmetic, in simple instructions for each element.
  int epilogueWork = 0;
  /// The epilogue has a loop or a branch, such as a combine's.
  bool looksUp = false;
  /// Otherwise it is too long to unroll, or its rows are not aligned.
  bool finishesInRegisters;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_STAGE_H
