// Follows the values of a body that differ from lane to lane.

#include "moe/Transforms/Lanes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

bool moe::isLoopIndex(Value value, unsigned loop) {
  if (auto position = value.getDefiningOp<PositionOp>())
    return position.getDim() == loop;
  auto index = value.getDefiningOp<linalg::IndexOp>();
  return index && index.getDim() == loop;
}

/// `varying` starts as the arguments of `body` that depend on `loop`.
static bool keepsLanesTogether(Block &body, unsigned loop,
                               llvm::DenseSet<Value> varying) {
  auto varies = [&](Value value) {
    return varying.contains(value) || isLoopIndex(value, loop);
  };
  auto visit = [&](Operation *inner) {
    if (inner->getNumRegions() || llvm::any_of(inner->getOperands(), varies))
      varying.insert_range(inner->getResults());
    bool possible =
        TypeSwitch<Operation *, bool>(inner)
            .Case([&](scf::IfOp branch) {
              return !varies(branch.getCondition());
            })
            .Case([&](scf::ForOp inner) {
              varying.insert_range(inner.getRegionIterArgs());
              return llvm::none_of(inner->getOperands().take_front(3), varies);
            })
            .Case([&](tensor::ExtractOp extract) {
              return llvm::none_of(extract.getIndices(), [&](Value index) {
                return varying.contains(index);
              });
            })
            .Default([&](Operation *) {
              return inner->hasTrait<OpTrait::Vectorizable>() ||
                     inner->hasTrait<OpTrait::IsTerminator>() ||
                     llvm::none_of(inner->getOperands(), varies);
            });
    return possible ? WalkResult::advance() : WalkResult::interrupt();
  };
  return !body.walk<WalkOrder::PreOrder>(visit).wasInterrupted();
}

bool moe::canVectorize(linalg::GenericOp op, unsigned loop) {
  llvm::DenseSet<Value> varying;
  for (OpOperand &operand : op->getOpOperands())
    if (op.isDpsInit(&operand) ||
        op.getMatchingIndexingMap(&operand).isFunctionOfDim(loop))
      varying.insert(op.getMatchingBlockArgument(&operand));
  return keepsLanesTogether(*op.getBody(), loop, std::move(varying));
}

bool moe::canVectorize(MatmulStageOp op) {
  auto arguments = op.getBody()->getArguments();
  llvm::DenseSet<Value> varying(arguments.begin(), arguments.end());
  for (auto [argument, map] : llvm::zip_equal(
           arguments.take_back(op.getIns().size()), op.getIndexingMapsArray()))
    if (!map.isFunctionOfDim(MatmulStageOp::Column))
      varying.erase(argument);
  return keepsLanesTogether(*op.getBody(), MatmulStageOp::Column,
                            std::move(varying));
}
