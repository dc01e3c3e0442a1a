// Canonical forms of the ops in which users write a layer.

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"

using namespace mlir;
using namespace moe;

/// Drops an optional operand that is a constant with no effect.
template <typename Op, typename Matcher>
static LogicalResult dropNeutral(Op op, MutableOperandRange operand,
                                 Matcher neutral, PatternRewriter &rewriter) {
  if (operand.empty() || !matchPattern(operand[0].get(), neutral))
    return rewriter.notifyMatchFailure(op, "the operand has an effect");
  rewriter.modifyOpInPlace(op, [&] { operand.clear(); });
  return success();
}

static LogicalResult dropNeutralOptions(GateOp op, PatternRewriter &rewriter) {
  bool unitScale = op.getScale() && op.getScale()->isExactlyValue(1);
  bool zeroEpsilon = op.getEpsilon() && op.getEpsilon()->isZero();
  bool keepsAll = op.getGroups() && op.getGroups() == op.getKeep();
  if (!unitScale && !zeroEpsilon && !keepsAll)
    return rewriter.notifyMatchFailure(op, "every option has an effect");
  rewriter.modifyOpInPlace(op, [&] {
    if (unitScale)
      op.removeScaleAttr();
    if (zeroEpsilon)
      op.removeEpsilonAttr();
    if (keepsAll) {
      op.removeGroupsAttr();
      op.removeKeepAttr();
      op.setGroupScore(GroupScore::Max);
    }
  });
  return success();
}

void GateOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                         MLIRContext *) {
  patterns.add(dropNeutralOptions);
  patterns.add(+[](GateOp op, PatternRewriter &rewriter) {
    return dropNeutral(op, op.getSelectionBiasMutable(), m_AnyZeroFloat(),
                       rewriter);
  });
  patterns.add(+[](GateOp op, PatternRewriter &rewriter) {
    return dropNeutral(op, op.getExpertScaleMutable(), m_OneFloat(), rewriter);
  });
}

template <typename Op>
static LogicalResult dropUnitWeights(Op op, PatternRewriter &rewriter) {
  return dropNeutral(op, op.getWeightsMutable(), m_OneFloat(), rewriter);
}

void DispatchOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                             MLIRContext *) {
  patterns.add(dropUnitWeights<DispatchOp>);
}

void CombineOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                            MLIRContext *) {
  patterns.add(dropUnitWeights<CombineOp>);
}

/// Weights are read in either orientation, so they need no transposed copy.
static LogicalResult foldTranspose(ExpertMatmulOp op,
                                   PatternRewriter &rewriter) {
  auto transpose = op.getWeights().getDefiningOp<linalg::TransposeOp>();
  if (!transpose || transpose.getPermutation() != ArrayRef<int64_t>{0, 2, 1} ||
      !transpose.getInput().getType().hasStaticShape())
    return rewriter.notifyMatchFailure(op, "the weights are not transposed");
  rewriter.modifyOpInPlace(op, [&] {
    op.getWeightsMutable().assign(transpose.getInput());
    op.setLayout(flip(op.getLayout()));
  });
  return success();
}

void ExpertMatmulOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                                 MLIRContext *) {
  patterns.add(foldTranspose);
  patterns.add(+[](ExpertMatmulOp op, PatternRewriter &rewriter) {
    return dropNeutral(op, op.getBiasMutable(), m_AnyZeroFloat(), rewriter);
  });
}
