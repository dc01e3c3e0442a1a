// Proves that a result can be computed in place.

#include "InPlace.h"
#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

static bool isElementwiseUse(MatmulStageOp op, OpResult result,
                             OpOperand &use) {
  using Axis = MatmulStageOp::Axis;
  AffineMap identity = AffineMap::getMultiDimMapWithTargets(
      Axis::NumAxes, {Axis::Row, Axis::Column}, op.getContext());
  if (op.getOutputs()[result.getResultNumber()].kind !=
      MatmulStageOp::Output::Whole)
    return false;
  for (auto [input, map] :
       llvm::zip_equal(op.getInsMutable(), op.getIndexingMapsArray()))
    // With several results, a kernel may run the epilogue once for each.
    if (&input == &use)
      return map == identity && op.getNumResults() == 1;
  return false;
}

static bool isElementwiseUse(RowStageOp op, OpResult result, OpOperand &use) {
  auto made = dyn_cast<OpResult>(
      op.getBody()->back().getOperand(result.getResultNumber()));
  auto generic = dyn_cast<linalg::GenericOp>(use.getOwner());
  if (!made || !generic || made.getOwner() != generic)
    return false;
  // The loops of a reduction end before its element is written.
  AffineMap map = generic.getIndexingMapMatchingResult(made);
  return map.isProjectedPermutation() &&
         generic.getMatchingIndexingMap(&use) == map;
}

bool moe::canOverwrite(OpResult result, BlockArgument argument) {
  auto isSafe = [&](OpOperand &use) {
    if (isa<tensor::DimOp>(use.getOwner()))
      return true;
    return TypeSwitch<Operation *, bool>(result.getOwner())
        .Case([&](OuterProductOp op) {
          return op.getOnto() && &use == op.getOntoMutable().begin();
        })
        .Case<MatmulStageOp, RowStageOp>(
            [&](auto op) { return isElementwiseUse(op, result, use); })
        .Default(false);
  };
  auto isRead = [](Operation *user) { return !isa<tensor::DimOp>(user); };
  return result.getType() == argument.getType() &&
         llvm::any_of(argument.getUsers(), isRead) &&
         llvm::all_of(argument.getUses(), isSafe);
}
