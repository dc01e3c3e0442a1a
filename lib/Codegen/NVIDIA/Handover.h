// How one kernel's end overlaps the next one's start, from sm_90 on.
//
// Each kernel waits for the one before it to end before it touches memory. If
// that one had itself waited before it let this one start, then all still
// earlier kernels have ended, and their results can be read without waiting.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HANDOVER_H
#define MOE_LIB_CODEGEN_NVIDIA_HANDOVER_H

#include "moe/Dialect/MoEOps.h"

namespace moe::nvidia {

/// When a kernel lets the next one start.
enum class Handover { BeforeWaiting, AfterWaiting, AtExit };

/// What every kernel of a matmul stage must do, at the earliest.
Handover getHandover(MatmulStageOp op);

/// Whether a stage's counts and weights can be read before waiting.
bool canReadWeightsEarly(MatmulStageOp op);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_HANDOVER_H
