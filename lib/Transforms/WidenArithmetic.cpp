// Makes stages compute in f32, and decides which roundings must stay.

#include "Matchers.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Selections.h"

namespace moe {
#define GEN_PASS_DEF_WIDENARITHMETICPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// Turns `op` on narrow floats into `op` on f32 between conversions.
static void widen(Operation *op) {
  if (!op->hasTrait<OpTrait::Elementwise>() ||
      isa<arith::ExtFOp, arith::TruncFOp, arith::BitcastOp, RoundedOp>(op))
    return;
  ImplicitLocOpBuilder b(op->getLoc(), op);
  for (OpOperand &operand : op->getOpOperands())
    if (isNarrow(operand.get().getType()))
      operand.set(b.createOrFold<arith::ExtFOp>(b.getF32Type(), operand.get()));
  b.setInsertionPointAfter(op);
  for (Value result : op->getResults()) {
    Type type = result.getType();
    if (!isNarrow(type))
      continue;
    result.setType(b.getF32Type());
    auto rounding = arith::TruncFOp::create(b, type, result);
    result.replaceAllUsesExcept(rounding, rounding);
  }
}

static void dropRoundings(Region &body) {
  SmallVector<arith::TruncFOp> roundings;
  body.walk([&](arith::TruncFOp op) {
    // A body that also reads the exact value may be after the difference.
    if (isNarrow(op.getType()) && !op.getRoundingmode() &&
        llvm::all_of(op.getIn().getUsers(), llvm::IsaPred<arith::TruncFOp>))
      roundings.push_back(op);
  });
  for (arith::TruncFOp rounding : roundings) {
    for (Operation *user : llvm::make_early_inc_range(rounding->getUsers()))
      if (auto widening = dyn_cast<arith::ExtFOp>(user);
          widening && widening.getType() == rounding.getIn().getType()) {
        widening.replaceAllUsesWith(rounding.getIn());
        widening.erase();
      }
    if (rounding->use_empty())
      rounding.erase();
  }
}

namespace {
struct WidenArithmeticPass
    : moe::impl::WidenArithmeticPassBase<WidenArithmeticPass> {
  void runOnOperation() override {
    SetVector<Operation *> router = findSelectingOps(getOperation());
    getOperation().walk([&](Operation *op) {
      if (!isa<linalg::GenericOp, MatmulStageOp>(op))
        return;
      op->getRegion(0).walk(widen);
      if (!router.contains(op))
        dropRoundings(op->getRegion(0));
      else if (auto matmul = dyn_cast<MatmulStageOp>(op))
        matmul.setBatchInvariant(true);
    });
    getOperation().walk([](RoundedOp op) {
      op.replaceAllUsesWith(op.getInput());
      op.erase();
    });
  }
};
} // namespace
