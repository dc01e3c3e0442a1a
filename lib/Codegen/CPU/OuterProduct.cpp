// An outer product on a CPU.

#include "OuterProduct.h"

using namespace mlir;
using namespace moe;

Val cpu::getOuterProductScratchBytes(Host &, OuterProductOp, const Isa &) {
  return 0;
}

void cpu::runOuterProduct(Host &, OuterProductOp, const Isa &) {
  llvm::report_fatal_error("outer products have no CPU kernel");
}
