// What an argument is to a layer, judged by the ops that use it.

#ifndef MOE_TOOLS_RUN_ROLES_H
#define MOE_TOOLS_RUN_ROLES_H

#include "mlir/IR/Value.h"

#include <optional>

namespace moe {

/// Whether `argument` holds a value for each token, unlike a weight.
bool isActivation(mlir::Value argument);

/// The standard deviation of random values for a float argument that keeps
/// results near 1 and routing near uniform.
double chooseDeviation(mlir::Value argument);

/// The number of experts, if `argument` is used only as expert ids.
std::optional<int64_t> findExpertCount(mlir::Value argument);

} // namespace moe

#endif // MOE_TOOLS_RUN_ROLES_H
