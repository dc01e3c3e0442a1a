// Shares a host's cores and memory among the ranks that run on it.

#ifndef MOE_TOOLS_RUN_HOST_H
#define MOE_TOOLS_RUN_HOST_H

#include "Team.h"

namespace moe {

/// Collective. OMP_NUM_THREADS, or else this rank's share of its cores.
llvm::Expected<int> chooseThreads(Team &team);

/// Collective. Fails unless `device` has room for the `bytes` of all the ranks
/// that use it. That error ends with `advice`.
llvm::Error checkSharedMemory(Team &team, DLDevice device, uint64_t bytes,
                              llvm::StringRef advice);

} // namespace moe

#endif // MOE_TOOLS_RUN_HOST_H
