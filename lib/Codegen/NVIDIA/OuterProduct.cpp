// An outer product on a GPU.

#include "OuterProduct.h"

using namespace mlir;
using namespace moe;

Val nvidia::getOuterProductScratchBytes(Host &, OuterProductOp,
                                        const Target &) {
  return 0;
}

void nvidia::runOuterProduct(Host &, DeviceModule &, OuterProductOp,
                             const Target &) {
  llvm::report_fatal_error("outer products have no CUDA kernel");
}
