// Marks the arithmetic that may use the GPU's quick instructions.

#include "moe/Codegen/Passes.h"
#include "moe/Dialect/Steps.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Selections.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace moe {
#define GEN_PASS_DEF_ALLOWAPPROXIMATIONSPASS
#include "moe/Codegen/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

static bool isNarrow(Value value) {
  return isa<BFloat16Type, Float16Type>(value.getType());
}

/// Marks what reaches the results only through a rounding to 16 bits.
static void allowApproximations(Region &body) {
  SetVector<Value> exact;
  body.walk([&](Operation *op) {
    if (op->hasTrait<OpTrait::IsTerminator>())
      exact.insert_range(op->getOperands());
  });
  for (size_t i = 0; i < exact.size(); ++i)
    if (Operation *op = exact[i].getDefiningOp();
        op && body.isAncestor(op->getParentRegion()) && !isNarrow(exact[i]))
      exact.insert_range(getInputs(op));
  body.walk([&](Operation *op) {
    if (isa<math::ExpOp, arith::DivFOp>(op) &&
        (isNarrow(op->getResult(0)) || !exact.contains(op->getResult(0))))
      op->setAttr(cast<arith::ArithFastMathInterface>(op).getFastMathAttrName(),
                  arith::FastMathFlagsAttr::get(op->getContext(),
                                                arith::FastMathFlags::afn));
  });
}

static void allowApproximations(func::FuncOp function) {
  SetVector<Operation *> selecting = findSelectingOps(function);
  function.walk([&](Operation *op) {
    auto stage = dyn_cast<MatmulStageOp>(op);
    if (stage ? !stage.getBatchInvariant()
              : isa<linalg::GenericOp>(op) && !selecting.contains(op))
      allowApproximations(op->getRegion(0));
  });
}

namespace {
struct AllowApproximationsPass
    : moe::impl::AllowApproximationsPassBase<AllowApproximationsPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      // How a step fuses depends on what it recomputes, which must change no
      // bit.
      bool isFused = llvm::any_of(
          llvm::make_pointer_range(function.getOps()),
          [](Operation *op) { return isa<MatmulStageOp, RowStageOp>(op); });
      if (isFused != isPartOfStep(function))
        allowApproximations(function);
    }
  }
};
} // namespace
