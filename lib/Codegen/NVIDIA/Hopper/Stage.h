// What Hopper's kernels can do with a matmul stage and the stage after it.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_STAGE_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_STAGE_H

#include "../MatmulPlan.h"
#include "moe/Transforms/Views.h"

namespace moe::nvidia::hopper {

/// A block keeps a table of this many groups of rows, at most.
inline constexpr int64_t mostGroups = 1024;

/// A matrix that an epilogue reads or writes through boxes in shared memory.
struct BoxedMatrix {
  mlir::Type getElementType() const;
  int countParts() const { return int(values.size()); }
  /// For 64 of the stage's columns.
  int countBoxes() const;

  /// Its rows are dense, whatever the last stride says.
  StridedView view;
  /// For each of the stage's columns it has one or two neighbouring elements.
  /// These are their numbers among `ins`, or among the yielded values.
  llvm::SmallVector<std::optional<unsigned>, 2> values;
};

int countBoxes(llvm::ArrayRef<BoxedMatrix> matrices);

struct Stage : MatmulPlan {
  explicit Stage(MatmulStageOp op);

  /// Stages with one description can have the same plans, at the same cost.
  std::string describe() const;

  /// The next stage, if it multiplies one of this one's results and nothing
  /// else reads that, so that it can stay on chip.
  std::optional<Stage> getChainable() const;
  /// The next stage, if it alone reads this one's result, and reads a token's
  /// rows only for that token and column, as a combine does.
  RowStageOp getSummable() const;

  /// The neighbouring result columns that a thread has of wgmma's sums.
  int getLanes() const { return interleaved ? 1 : 2; }
  /// Whether each run of a tile's columns can have its own copy of the
  /// epilogue.
  bool hasShortEpilogue() const { return epilogueWork <= 24; }

  mutable MatmulStageOp op;
  /// Each multiplies its own weights, into the same sums.
  llvm::SmallVector<mlir::Value, 2> allLhs;
  /// Why only the general kernel can run it; or empty.
  std::string obstacle;
  /// Threads copy its rows, which are gathered or constant.
  bool copiesRows;
  /// The epilogue's arithmetic, in simple instructions for each element.
  int epilogueWork = 0;
  /// The epilogue has a loop or a branch, such as a combine's.
  bool looksUp = false;
  /// Otherwise it is too long, has too many results, or its rows are not
  /// aligned.
  bool finishesInRegisters;
  bool sumsRows = false;
  /// All the results but row sums.
  llvm::SmallVector<BoxedMatrix> boxedResults;
  /// What an epilogue in registers fetches ahead: matrices, and the numbers of
  /// `ins` that are the same in each column. It loads the rest where needed.
  llvm::SmallVector<BoxedMatrix> boxedInputs;
  llvm::SmallVector<unsigned> rowInputs;

private:
  void findResults();
  void findInputs();
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_STAGE_H
