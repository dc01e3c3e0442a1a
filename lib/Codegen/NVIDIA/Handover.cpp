// An expert matmul hands over late, so that the next can fetch weights early.

#include "Handover.h"
#include "Groups.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

Handover nvidia::getHandover(MatmulStageOp op) {
  return op.getCounts() ? Handover::AfterWaiting : Handover::BeforeWaiting;
}

bool nvidia::canReadWeightsEarly(MatmulStageOp op) {
  auto last = op.getLhs().getDefiningOp<MatmulStageOp>();
  return getOwnRoute(op) && last && getNextStage(last) == op &&
         getHandover(last) != Handover::BeforeWaiting &&
         llvm::all_of(op.getWeights(), [](Value weights) {
           return isa<BlockArgument>(getViewRoot(weights));
         });
}
