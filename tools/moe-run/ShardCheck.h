// The work of --check on many ranks.

#ifndef MOE_TOOLS_RUN_SHARDCHECK_H
#define MOE_TOOLS_RUN_SHARDCHECK_H

#include "Execution.h"

namespace moe {

/// Fails unless the layer's original is known.
llvm::Error expectCheckable(const Layer &layer);

/// As `checkResults`, for the whole `results` of a layer of many ranks. It runs
/// on this rank alone.
llvm::Error checkShards(const Layer &layer, const Bindings &bindings,
                        const ExecutionOptions &options,
                        llvm::ArrayRef<Tensor> results,
                        llvm::raw_ostream &report);

} // namespace moe

#endif // MOE_TOOLS_RUN_SHARDCHECK_H
