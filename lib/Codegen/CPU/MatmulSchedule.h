// The host's part of a matmul stage: its memory, and its items of work.

#ifndef MOE_LIB_CODEGEN_CPU_MATMULSCHEDULE_H
#define MOE_LIB_CODEGEN_CPU_MATMULSCHEDULE_H

#include "MatmulPlan.h"
#include "Task.h"

namespace moe::cpu {

/// The stage's share of the workspace: the list of blocks, and then each
/// thread's memory. Offsets and sizes are in bytes.
struct MatmulScratch {
  MatmulScratch(Host &host, MatmulStageOp op, const MatmulPlan &plan);

  /// The most rows in a block, and the most rows times panels in an item.
  Val blockRows, stripRows;
  Val firstThread, threadBytes, totalBytes;
  /// Within a thread's memory, which starts with its packed rows.
  Val sums, repacked;
};

/// What the host decides for one call. Item i is strip i % strips of block
/// i / strips, so neighbouring items share their rows.
struct MatmulSchedule {
  MatmulSchedule(Host &host, MatmulStageOp op, const MatmulPlan &plan,
                 Val isPacked);

  MatmulScratch scratch;
  Ptr blocks;
  Val liveRows, stripPanels, strips, items;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MATMULSCHEDULE_H
