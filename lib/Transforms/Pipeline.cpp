// The order of the passes that do not depend on a target.

#include "moe/Transforms/Passes.h"

#include "mlir/Pass/PassRegistry.h"

using namespace mlir;

void moe::registerTransforms() {}
