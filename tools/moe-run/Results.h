// A step's whole results, and the names and shapes under which they are saved.

#ifndef MOE_TOOLS_RUN_RESULTS_H
#define MOE_TOOLS_RUN_RESULTS_H

#include "Bindings.h"

namespace moe {

/// Collective. Gives the root the whole results, from the `own` ones of each
/// rank. Saved tensors, and the other ranks' results, have no data.
llvm::Expected<Tensors> gatherResults(const Layer &layer,
                                      const Bindings &bindings, Tensors own);

/// All of `results` but the saved tensors, in the shapes that the files had.
std::vector<NamedTensor> nameResults(const Step &step, const Bindings &bindings,
                                     llvm::ArrayRef<Tensor> results);

/// Splits each tensor with a `{}` in its name into one for each expert.
std::vector<NamedTensor> unstack(llvm::ArrayRef<NamedTensor> tensors);

} // namespace moe

#endif // MOE_TOOLS_RUN_RESULTS_H
