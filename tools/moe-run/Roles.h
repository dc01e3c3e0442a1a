// What an argument is to a layer, judged by the ops that use it.

#ifndef MOE_TOOLS_RUN_ROLES_H
#define MOE_TOOLS_RUN_ROLES_H

#include "RandomValues.h"

#include "mlir/IR/Value.h"

#include <optional>

namespace moe {

/// Whether `argument` holds a value for each token, unlike a weight.
bool isActivation(mlir::BlockArgument argument);

/// Whether `argument` is, or becomes, the weights or the bias of experts.
bool holdsExperts(mlir::BlockArgument argument);

/// Values for `argument` that keep results near 1 and routing near uniform.
/// None for integers of which it cannot be told which are valid.
std::optional<RandomValues> chooseRandomValues(mlir::BlockArgument argument,
                                               DType dtype, uint64_t seed);

} // namespace moe

#endif // MOE_TOOLS_RUN_ROLES_H
