// The host's part of an outer product: its plan, its memory and its items.
//
// It is a matmul whose depth is a group's rows. The columns of `rhs` are packed
// as weights, and those of `lhs` as rows; see MatmulPlan.h for the terms. An
// item is a *range* of blocks of an expert's result times a strip of panels.
// Each sum takes its terms in the order of rows, however the work is cut.

#ifndef MOE_LIB_CODEGEN_CPU_OUTERPRODUCTSCHEDULE_H
#define MOE_LIB_CODEGEN_CPU_OUTERPRODUCTSCHEDULE_H

#include "MatmulPlan.h"
#include "Task.h"

namespace moe::cpu {

struct OuterProductPlan {
  OuterProductPlan(OuterProductOp op, const Isa &isa);

  TileShape tile;
  int64_t experts, height, width; ///< Of the result.
  int64_t blockRows, blocks, vectors, panels;
  /// The rows from one unit of a packed block to the next.
  int64_t unitRows;
  int64_t maxPassUnits;
  /// What a pass of a packed strip may take of L2.
  int64_t maxStripBytes;
  /// Whether the result is written past the caches, if it is aligned.
  bool mayStream;
};

/// The stage's share of the workspace: the list of groups, and then each
/// thread's memory. Offsets and sizes are in bytes.
struct OuterProductScratch {
  OuterProductScratch(Host &host, OuterProductOp op,
                      const OuterProductPlan &plan);

  Val stripBytes, sumsBytes;
  Val firstThread, threadBytes, totalBytes;
  /// Within a thread's memory, which starts with its packed block.
  Val strip, sums;
};

/// What the host decides for one call. Items go by expert, then by strip and
/// then by range, so neighbours share a packed strip.
struct OuterProductSchedule {
  OuterProductSchedule(Host &host, OuterProductOp op,
                       const OuterProductPlan &plan);

  OuterProductScratch scratch;
  Ptr groups;
  Val passUnits, stripPanels, strips, rangeBlocks, ranges, items;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_OUTERPRODUCTSCHEDULE_H
