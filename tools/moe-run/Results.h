// The names and shapes under which a step's results are saved.

#ifndef MOE_TOOLS_RUN_RESULTS_H
#define MOE_TOOLS_RUN_RESULTS_H

#include "Bindings.h"

namespace moe {

/// All of `results` but the saved tensors, in the shapes that the files had.
std::vector<NamedTensor> nameResults(const Step &step, const Bindings &bindings,
                                     llvm::ArrayRef<Tensor> results);

/// Splits each tensor with a `{}` in its name into one for each expert.
std::vector<NamedTensor> unstack(llvm::ArrayRef<NamedTensor> tensors);

} // namespace moe

#endif // MOE_TOOLS_RUN_RESULTS_H
