// Fuses outer products with what comes before and after them.

#include "Matchers.h"
#include "MatmulStages.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

static OpOperand &getFactor(OuterProductOp op, Side side) {
  return side == Side::Lhs ? op.getLhsMutable() : op.getRhsMutable();
}

static LogicalResult stageDenseOuterProduct(linalg::GenericOp op,
                                            PatternRewriter &rewriter) {
  std::optional<std::array<Value, 2>> factors = matchOuterProduct(op);
  if (!factors)
    return rewriter.notifyMatchFailure(op, "not a sum of outer products");
  Value init = op.getOutputs().front();
  rewriter.replaceOpWithNewOp<OuterProductOp>(
      op, op.getType(0), (*factors)[0], (*factors)[1], /*counts=*/nullptr,
      /*sources=*/nullptr, isZeros(init) ? nullptr : init);
  return success();
}

/// Kernels widen and gather as they load.
static LogicalResult foldFactors(OuterProductOp op, PatternRewriter &rewriter) {
  for (Side side : {Side::Rhs, Side::Lhs}) {
    OpOperand &factor = getFactor(op, side);
    if (std::optional<Copy> copy = matchCopy(factor.get());
        copy && copy->isExact && !copy->transposed) {
      rewriter.modifyOpInPlace(op, [&] { factor.set(copy->source); });
      return success();
    }
    GatherOp gather = getOwnGather(factor.get(), op.getCounts());
    if (!gather || gather.getWeights() || op.getSources())
      continue;
    rewriter.modifyOpInPlace(op, [&] {
      factor.set(gather.getX());
      op.getSourcesMutable().assign(gather.getSources());
      op.setSide(side);
      op.setK(gather.getK());
    });
    return success();
  }
  return rewriter.notifyMatchFailure(op, "no factor is a copy or a gather");
}

/// Makes `op` give the result of its only reader.
static void takeOver(OuterProductOp op, linalg::GenericOp reader,
                     PatternRewriter &rewriter, function_ref<void()> change) {
  rewriter.modifyOpInPlace(op, [&] {
    change();
    op->getResult(0).setType(reader.getType(0));
  });
  rewriter.moveOpBefore(op, reader);
  rewriter.replaceOp(reader, op);
}

static LogicalResult foldReader(linalg::GenericOp reader,
                                PatternRewriter &rewriter) {
  for (OpOperand *input : reader.getDpsInputOperands()) {
    auto op = input->get().getDefiningOp<OuterProductOp>();
    if (!op || !op->hasOneUse() || op->getBlock() != reader->getBlock() ||
        !isStageFloat(reader.getResult(0)) ||
        !cast<ShapedType>(reader.getType(0)).hasStaticShape())
      continue;
    std::optional<Copy> copy = matchCopy(reader.getResult(0));
    if (copy && !(copy->transposed && op.getOnto())) {
      takeOver(op, reader, rewriter, [&] {
        if (!copy->transposed)
          return;
        Value lhs = op.getLhs();
        op.getLhsMutable().assign(op.getRhs());
        op.getRhsMutable().assign(lhs);
        op.setSide(op.gathers(Side::Rhs) ? Side::Lhs : Side::Rhs);
      });
      return success();
    }
    if (op.getOnto() || !isSumOfTwo(reader))
      continue;
    Value other = reader.getOperand(1 - input->getOperandNumber());
    if (!isStageFloat(other) ||
        !cast<ShapedType>(other.getType()).hasStaticShape())
      continue;
    takeOver(op, reader, rewriter, [&] { op.getOntoMutable().assign(other); });
    return success();
  }
  return rewriter.notifyMatchFailure(reader, "not a copy or a sum of one");
}

void moe::populateOuterProductPatterns(RewritePatternSet &patterns) {
  patterns.add(stageDenseOuterProduct);
  patterns.add(foldFactors);
  patterns.add(foldReader);
}
