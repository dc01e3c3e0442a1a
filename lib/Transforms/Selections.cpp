// Follows selections back to what they depend on.

#include "moe/Transforms/Selections.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Passes.h"

using namespace mlir;
using namespace moe;

SetVector<Operation *> moe::findSelectingOps(Operation *root) {
  SetVector<Operation *> router;
  // Whatever gives integers may select, as a user's own argmax does.
  root->walk([&](Operation *op) {
    if (isa<TopKOp, linalg::GenericOp>(op) &&
        llvm::any_of(op->getResults(), [](Value result) {
          return getElementTypeOrSelf(result).isInteger();
        }))
      router.insert(op);
  });
  auto visit = [&](Value value) {
    if (auto stage = value.getDefiningOp<RowStageOp>())
      value = stage.getBody()->back().getOperand(
          cast<OpResult>(value).getResultNumber());
    Operation *producer = value.getDefiningOp();
    auto matmul = dyn_cast_or_null<MatmulStageOp>(producer);
    if (producer && !isa<ExpertMatmulOp>(producer) &&
        !(matmul && matmul.getCounts()))
      router.insert(producer);
  };
  for (size_t i = 0; i < router.size(); ++i)
    llvm::for_each(getInputs(router[i]), visit);
  return router;
}
