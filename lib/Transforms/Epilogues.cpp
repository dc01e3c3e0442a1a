// Makes an elementwise op the epilogue of the products that it reads.

#include "MatmulStages.h"
#include "moe/Transforms/Lanes.h"

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace moe;

/// The stage that `op` alone reads through `input`, element for element.
static MatmulStageOp getFusableStage(linalg::GenericOp op, OpOperand *input) {
  auto stage = input->get().getDefiningOp<MatmulStageOp>();
  if (!stage || stage->getBlock() != op->getBlock() ||
      cast<ShapedType>(stage.getType(0)).getShape() !=
          op.getShape(op.getDpsInitOperand(0)))
    return nullptr;
  // An op that knows its row may be the mask that writes the dead ones.
  if (stage.getCounts() && !hasPlainBody(op))
    return nullptr;
  for (OpOperand &use : stage->getUses())
    if (use.getOwner() != op || !op.isDpsInput(&use) ||
        !op.getMatchingIndexingMap(&use).isIdentity())
      return nullptr;
  return stage;
}

static bool canShareKernel(MatmulStageOp a, MatmulStageOp b) {
  return a.getWeights().size() + b.getWeights().size() <= 2 &&
         a.getLhs() == b.getLhs() && a.getCounts() == b.getCounts() &&
         a.getSources() == b.getSources() && a.getK() == b.getK() &&
         a.getLayout() == b.getLayout() &&
         a.getWeightsType() == b.getWeightsType();
}

/// Chooses two stages that can share a kernel, or else the last to run, so that
/// the other inputs are ready when it does.
static SmallVector<MatmulStageOp> chooseStages(linalg::GenericOp op) {
  llvm::SmallSetVector<MatmulStageOp, 4> candidates;
  for (OpOperand *input : op.getDpsInputOperands())
    if (MatmulStageOp stage = getFusableStage(op, input))
      candidates.insert(stage);
  for (auto [i, a] : llvm::enumerate(candidates))
    for (MatmulStageOp b : llvm::drop_begin(candidates, i + 1))
      if (canShareKernel(a, b))
        return {a, b};
  if (candidates.empty())
    return {};
  return {*llvm::max_element(candidates, [](Operation *a, Operation *b) {
    return a->isBeforeInBlock(b);
  })};
}

/// Whether the body's lookups and loops can run on a vector of columns.
static bool hasRowWiseBody(linalg::GenericOp op) {
  SetVector<Value> captured;
  getUsedValuesDefinedAbove(op.getRegion(), captured);
  WalkResult nested = op.walk([&](linalg::IndexOp index) {
    return WalkResult(success(index->getParentOp() == op));
  });
  return !nested.wasInterrupted() && canVectorize(op, 1) &&
         llvm::all_of(captured, [](Value value) {
           return isa<TensorType>(value.getType()) ||
                  matchPattern(value, m_Constant());
         });
}

static bool canBeEpilogue(linalg::GenericOp op) {
  auto isIndexable = [&](OpOperand &operand) {
    return isa<RankedTensorType>(operand.get().getType()) &&
           op.getMatchingIndexingMap(&operand).isProjectedPermutation(
               /*allowZeroInResults=*/true);
  };
  return op.getNumResults() == 1 && op.getNumLoops() == 2 &&
         op.isAllParallelLoops() && hasRowWiseBody(op) &&
         isa<Float32Type, BFloat16Type, Float16Type>(
             getElementTypeOrSelf(op.getType(0))) &&
         op.getIndexingMapsArray().back().isIdentity() &&
         llvm::all_of(op->getOpOperands(), isIndexable);
}

static LogicalResult fuseEpilogue(linalg::GenericOp op,
                                  PatternRewriter &rewriter) {
  if (!canBeEpilogue(op))
    return rewriter.notifyMatchFailure(op, "not elementwise on a matrix");
  SmallVector<MatmulStageOp> stages = chooseStages(op);
  if (stages.empty())
    return rewriter.notifyMatchFailure(op, "not a product's only reader");

  StageOperands operands(stages.front());
  operands.weights.clear();
  for (MatmulStageOp stage : stages) {
    llvm::append_range(operands.weights, stage.getWeights());
    for (auto [input, map] :
         llvm::zip_equal(stage.getIns(), stage.getIndexingMapsArray()))
      operands.addInput(input, map);
  }
  auto addOperand = [&](OpOperand &operand) {
    AffineMap map = op.getMatchingIndexingMap(&operand).compose(getStageMap(
        op.getContext(), {MatmulStageOp::Row, MatmulStageOp::Column}));
    return operands.addInput(operand.get(), map);
  };
  auto isExtraInput = [&](OpOperand &operand) {
    return op.payloadUsesValueFromOperand(&operand) &&
           !llvm::is_contained(stages,
                               operand.get().getDefiningOp<MatmulStageOp>());
  };
  for (OpOperand &operand : op->getOpOperands())
    if (isExtraInput(operand))
      addOperand(operand);

  // Every input has its place by now, so `addInput` only finds it.
  auto epilogue = [&](ValueRange sums, ValueRange ins) {
    IRMapping products;
    for (MatmulStageOp stage : stages) {
      SmallVector<Value> arguments(sums.take_front(stage.getWeights().size()));
      sums = sums.drop_front(arguments.size());
      for (auto [input, map] :
           llvm::zip_equal(stage.getIns(), stage.getIndexingMapsArray()))
        arguments.push_back(ins[operands.addInput(input, map)]);
      products.map(stage.getResult(0),
                   inlineBody(rewriter, *stage.getBody(), arguments));
    }
    SmallVector<Value> arguments;
    for (OpOperand &operand : op->getOpOperands())
      arguments.push_back(isExtraInput(operand)
                              ? ins[addOperand(operand)]
                              : products.lookupOrNull(operand.get()));
    return inlineBody(rewriter, *op.getBody(), arguments);
  };
  rewriter.replaceOp(op, operands.build(rewriter, stages.front().getLoc(),
                                        op.getType(0), epilogue));
  return success();
}

void moe::populateEpiloguePatterns(RewritePatternSet &patterns) {
  patterns.add(fuseEpilogue);
}
