// The work of --check.

#ifndef MOE_TOOLS_RUN_CHECK_H
#define MOE_TOOLS_RUN_CHECK_H

#include "Execution.h"

namespace moe {

/// Compares `results`, which `layer` gave with these bindings and options, with
/// the reference. Writes the worst error to `report`. A mismatch is an error.
llvm::Error checkResults(const Layer &layer, const Bindings &bindings,
                         const ExecutionOptions &options,
                         llvm::ArrayRef<Tensor> results,
                         llvm::raw_ostream &report);

} // namespace moe

#endif // MOE_TOOLS_RUN_CHECK_H
