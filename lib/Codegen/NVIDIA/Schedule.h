// Which plan each matmul stage of a function has, for each number of rows.
// Those are the rows that are likely to be live.

#ifndef MOE_LIB_CODEGEN_NVIDIA_SCHEDULE_H
#define MOE_LIB_CODEGEN_NVIDIA_SCHEDULE_H

#include "Hopper/Plan.h"
#include "moe/Codegen/Target.h"
#include "moe/Codegen/Tuning.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe::nvidia {

class Schedule {
public:
  /// From more rows than the last range's, up to `mostRows`.
  struct Range {
    int64_t mostRows;
    hopper::Plan plan;
    /// The stage before is chained, and does this one's work instead.
    bool isIdle;
  };
  struct Entry {
    /// `rows` is within the function's limits.
    const Range &getRange(int64_t rows) const;

    hopper::Stage stage;
    llvm::SmallVector<Range> ranges;
  };

  /// Fails with a diagnostic if `tuning` has a plan that a stage cannot have.
  static mlir::FailureOr<Schedule> create(mlir::func::FuncOp function,
                                          const Target &target,
                                          const Tuning &tuning);

  /// In the order of the stages.
  llvm::ArrayRef<Entry> getEntries() const { return entries; }
  const Entry &getEntry(MatmulStageOp op) const;

private:
  std::vector<Entry> entries;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_SCHEDULE_H
