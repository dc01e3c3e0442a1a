// Lets a thread have the loads of a short loop in flight together.

#ifndef MOE_LIB_CODEGEN_NVIDIA_OVERLAPLOADS_H
#define MOE_LIB_CODEGEN_NVIDIA_OVERLAPLOADS_H

#include "../KernelBuilder.h"

namespace moe::nvidia {

/// A combine loops over its k routes, and loads a row only if the slot is not
/// empty. A GPU does not guess at branches, so each load would wait for the
/// last. This rewrites such loops in what `emit` emits as straight code, whose
/// loads read zeros where they would have been skipped.
void overlapLoads(KernelBuilder &kb, llvm::function_ref<void()> emit);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_OVERLAPLOADS_H
