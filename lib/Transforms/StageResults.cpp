// Folds into a matmul stage the ops that only place or sum its results, and the
// one that lays the routes' weights out by row.

#include "Generics.h"
#include "MatmulStages.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using Output = MatmulStageOp::Output;

/// The yielded element of a result that has one column for each of a product's.
static Value getElement(Value tensor) {
  auto stage = tensor.getDefiningOp<MatmulStageOp>();
  if (!stage)
    return nullptr;
  Output output = stage.getOutputs()[cast<OpResult>(tensor).getResultNumber()];
  return output.kind == Output::Whole
             ? stage.getBody()->back().getOperand(output.firstValue)
             : nullptr;
}

/// Rebuilds `stage` with a result more, which takes `elements`, and without
/// those that only `reader` reads. Gives the new result.
static Value addResult(MatmulStageOp stage, Operation *reader, Type type,
                       ValueRange elements, PatternRewriter &rewriter) {
  Operation *yield = stage.getBody()->getTerminator();
  SmallVector<Value> kept, yielded;
  for (const Output &output : stage.getOutputs()) {
    if (llvm::all_of(output.tensor.getUsers(),
                     [&](Operation *user) { return user == reader; }))
      continue;
    kept.push_back(output.tensor);
    llvm::append_range(yielded, yield->getOperands().slice(
                                    output.firstValue, output.countValues()));
  }
  llvm::append_range(yielded, elements);
  yield->setOperands(yielded);
  SmallVector<Type> types(ValueRange(kept).getTypes());
  types.push_back(type);

  OpBuilder::InsertionGuard guard(rewriter);
  rewriter.setInsertionPoint(stage);
  MatmulStageOp rebuilt = StageOperands(stage).copy(rewriter, stage, types);
  rewriter.replaceAllUsesWith(kept, rebuilt.getResults().drop_back());
  return rebuilt.getResults().back();
}

static LogicalResult foldJoin(JoinOp op, PatternRewriter &rewriter) {
  auto stage = op.getFirst().getDefiningOp<MatmulStageOp>();
  Value first = getElement(op.getFirst()), second = getElement(op.getSecond());
  if (!first || !second || op.getSecond().getDefiningOp() != stage)
    return rewriter.notifyMatchFailure(op, "not of one stage's results");
  if (stage.getInterleaved() != op.getInterleaved() &&
      llvm::any_of(stage.getOutputs(), [](const Output &output) {
        return output.kind == Output::Pair;
      }))
    return rewriter.notifyMatchFailure(op, "its other pairs lie otherwise");
  stage.setInterleaved(op.getInterleaved());
  rewriter.replaceOp(
      op, addResult(stage, op, op.getType(), {first, second}, rewriter));
  rewriter.eraseOp(stage);
  return success();
}

static bool isOnes(Value tensor) {
  auto splat = dyn_cast_or_null<FloatAttr>(getSplatValue(tensor));
  return splat && splat.getValue().isExactlyValue(1);
}

/// A dot with ones sums rows, which the stage begins.
static LogicalResult foldRowSums(RouteDotOp op, PatternRewriter &rewriter) {
  Value element = getElement(op.getRows());
  RankedTensorType type = op.getRows().getType();
  if (!element || !isOnes(op.getX()) || !element.getType().isF32() ||
      type.getDimSize(1) == 1)
    return rewriter.notifyMatchFailure(op, "not the sums of a stage's rows");
  int64_t parts =
      llvm::divideCeilSigned(type.getDimSize(1), MatmulStageOp::summedColumns);
  auto stage = op.getRows().getDefiningOp<MatmulStageOp>();
  GenericBuilder b(op.getLoc(), rewriter);
  Value sums = addResult(stage, op, type.clone({type.getDimSize(0), parts}),
                         element, rewriter);
  Value ones = b.filled({b.size(op.getSlots(), 0), b.getIndexAttr(parts)},
                        b.getF32FloatAttr(1));
  rewriter.replaceOpWithNewOp<RouteDotOp>(op, ones, sums, op.getSlots());
  rewriter.eraseOp(stage);
  return success();
}

bool moe::isWeightOfEachRow(GatherOp op) {
  return op.getWeights() && op.getType().getDimSize(1) == 1 &&
         isOnes(op.getX()) &&
         op.getWeights().getType().getElementType() ==
             op.getType().getElementType();
}

static LogicalResult readWeightsByRoute(MatmulStageOp op,
                                        PatternRewriter &rewriter) {
  MLIRContext *context = op.getContext();
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  for (auto [input, map] : llvm::zip_equal(op.getInsMutable(), maps)) {
    auto column = input.get().getDefiningOp<tensor::CollapseShapeOp>();
    auto gather = column ? column.getSrc().getDefiningOp<GatherOp>() : nullptr;
    if (!gather || !isWeightOfEachRow(gather) ||
        gather.getSources() != op.getSources() || gather.getK() != op.getK() ||
        map != getStageMap(context, MatmulStageOp::Row))
      continue;
    map = getStageMap(context, {MatmulStageOp::Token, MatmulStageOp::Choice});
    rewriter.modifyOpInPlace(op, [&] {
      input.set(gather.getWeights());
      op.setIndexingMapsAttr(rewriter.getAffineMapArrayAttr(maps));
    });
    return success();
  }
  return rewriter.notifyMatchFailure(op, "no input is its routes' weights");
}

static LogicalResult foldZeroing(ZeroDeadRowsOp op, PatternRewriter &rewriter) {
  auto stage = op.getRows().getDefiningOp<MatmulStageOp>();
  if (!stage || stage.getCounts() != op.getCounts())
    return rewriter.notifyMatchFailure(op, "not of a stage with these groups");
  rewriter.modifyOpInPlace(stage, [&] { stage.setZeroDeadRows(true); });
  rewriter.replaceOp(op, op.getRows());
  return success();
}

void moe::populateStageResultPatterns(RewritePatternSet &patterns) {
  patterns.add(foldJoin);
  patterns.add(foldRowSums);
  patterns.add(readWeightsByRoute);
  patterns.add(foldZeroing);
}
