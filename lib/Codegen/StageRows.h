// Which of a stage's rows one run takes, and how many are likely to be live.

#ifndef MOE_LIB_CODEGEN_STAGEROWS_H
#define MOE_LIB_CODEGEN_STAGEROWS_H

#include "Kernel.h"
#include "Team.h"

namespace moe {

struct RowRange {
  Val size() const { return end - first; }

  Val first, end;
};

/// As values of the host: all of the stage's rows, or those of `host.part`.
RowRange getRowsToRun(Host &host, RowStageOp op);

/// A team finds the rows of `host.part` among one expert's, as i64.
RowRange narrowToPart(Kernel &kernel, const Team &team, MatmulStageOp op,
                      Val expert, RowRange group);

/// The routes of the tokens of `host.part`, to any expert or to none.
Val countRoutesOfPart(Host &host, MatmulStageOp op);

/// Whether this run of a stage is the one to zero its dead rows.
Val zeroesDeadRows(Host &host);

/// About one row in so many is live, of those that `counts` groups. It may be
/// null.
int64_t getSparsity(mlir::Value counts);

/// How many of a stage's `rows` are likely to be live: none only if there are
/// none. It may decide speed, but any number can be.
inline Val expectLiveRows(Val rows, mlir::Value counts) {
  return ceilDiv(rows, getSparsity(counts));
}

} // namespace moe

#endif // MOE_LIB_CODEGEN_STAGEROWS_H
