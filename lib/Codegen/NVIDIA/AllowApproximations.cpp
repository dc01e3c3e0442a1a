// Marks the arithmetic that may use the GPU's quick instructions.

#include "moe/Codegen/Passes.h"
#include "moe/Dialect/MoEOps.h"

namespace moe {
#define GEN_PASS_DEF_ALLOWAPPROXIMATIONSPASS
#include "moe/Codegen/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

static void allowApproximations(MatmulStageOp op) {
  if (op.getBatchInvariant() ||
      getElementTypeOrSelf(op.getType(0)).getIntOrFloatBitWidth() != 16)
    return;
  op.getBody()->walk([](Operation *inner) {
    if (auto exponential = dyn_cast<math::ExpOp>(inner))
      exponential.setFastmath(arith::FastMathFlags::afn);
    else if (auto division = dyn_cast<arith::DivFOp>(inner))
      division.setFastmath(arith::FastMathFlags::afn);
  });
}

namespace {
struct AllowApproximationsPass
    : moe::impl::AllowApproximationsPassBase<AllowApproximationsPass> {
  void runOnOperation() override { getOperation().walk(allowApproximations); }
};
} // namespace
