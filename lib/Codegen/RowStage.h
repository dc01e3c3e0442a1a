// Emits one row of a row stage, for any target.

#ifndef MOE_LIB_CODEGEN_ROWSTAGE_H
#define MOE_LIB_CODEGEN_ROWSTAGE_H

#include "Kernel.h"
#include "Team.h"

namespace moe {

/// The memory that a team needs for the values that stay in the stage.
int64_t getTemporaryBytes(RowStageOp op);

/// The width of a stage that is one op on a matrix, whose threads never meet.
std::optional<int64_t> getIndependentWidth(RowStageOp op);

/// A rough count of the elements that a row visits.
int64_t estimateRowWork(RowStageOp op);

void emitRow(Kernel &kernel, RowStageOp op, const Team &team, Val row,
             Ptr temporaries);

/// For a stage with an independent width: whether `emitColumns` can take
/// several lanes.
bool canEmitColumnsTogether(RowStageOp op);

/// Emits `lanes` neighbouring columns of one row of such a stage.
void emitColumns(Kernel &kernel, RowStageOp op, Val row, Val column, int lanes);

} // namespace moe

#endif // MOE_LIB_CODEGEN_ROWSTAGE_H
