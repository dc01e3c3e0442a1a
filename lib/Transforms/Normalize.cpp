// Brings upstream tensor ops to the one form that fusion reads.

#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Rewrite.h"
#include "moe/Transforms/Views.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/Utils/Utils.h"

namespace moe {
#define GEN_PASS_DEF_NORMALIZEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// Converts each element of a float tensor to a wider or narrower type.
static Value convertElements(OpBuilder &b, Location loc, Value tensor,
                             Type element) {
  Value init = tensor::EmptyOp::create(
      b, loc, tensor::getMixedSizes(b, loc, tensor), element);
  if (auto splat = dyn_cast_or_null<FloatAttr>(getSplatValue(tensor))) {
    Value value = arith::ConstantOp::create(
        b, loc, b.getFloatAttr(element, splat.getValueAsDouble()));
    return linalg::FillOp::create(b, loc, value, init).getResult(0);
  }
  return linalg::CopyOp::create(b, loc, tensor, init).getResult(0);
}

/// Widens a term of a sum. A product is formed in f32, where it is exact.
static Value widenTerm(OpBuilder &b, Value term) {
  auto widen = [&](Value value) -> Value {
    return arith::ExtFOp::create(b, term.getLoc(), b.getF32Type(), value);
  };
  auto product = term.getDefiningOp<arith::MulFOp>();
  if (!product)
    return widen(term);
  Value lhs = widen(product.getLhs()), rhs = widen(product.getRhs());
  return arith::MulFOp::create(b, term.getLoc(), lhs, rhs);
}

static LogicalResult accumulateInF32(linalg::GenericOp op,
                                     PatternRewriter &rewriter) {
  if (op.getNumReductionLoops() == 0 || op.getNumResults() != 1)
    return rewriter.notifyMatchFailure(op, "not a single reduction");
  BlockArgument sum = op.getRegionOutputArgs().front();
  Type narrow = sum.getType(), f32 = rewriter.getF32Type();
  auto add = op.getBody()->back().getOperand(0).getDefiningOp<arith::AddFOp>();
  if (!isa<BFloat16Type, Float16Type>(narrow) || !add || !add->hasOneUse() ||
      !sum.hasOneUse() || *sum.user_begin() != add)
    return rewriter.notifyMatchFailure(op, "not a sum of narrow floats");

  Location loc = op.getLoc();
  Value init = convertElements(rewriter, loc, op.getOutputs().front(), f32);
  auto wide = linalg::GenericOp::create(
      rewriter, loc, init.getType(), op.getInputs(), init,
      op.getIndexingMapsArray(), op.getIteratorTypesArray(),
      [&](OpBuilder &b, Location, ValueRange arguments) {
        IRMapping mapping;
        mapping.map(op.getBody()->getArguments(), arguments);
        for (Operation &inner : op.getBody()->without_terminator())
          if (&inner != add)
            b.clone(inner, mapping);
        Value term = add.getLhs() == sum ? add.getRhs() : add.getLhs();
        term = widenTerm(b, mapping.lookupOrDefault(term));
        Value next = arith::AddFOp::create(b, loc, arguments.back(), term);
        linalg::YieldOp::create(b, loc, next);
      });
  rewriter.replaceOp(op,
                     convertElements(rewriter, loc, wide.getResult(0), narrow));
  return success();
}

static LogicalResult decomposeSoftmax(linalg::SoftmaxOp op,
                                      PatternRewriter &rewriter) {
  if (!op.hasPureTensorSemantics())
    return rewriter.notifyMatchFailure(op, "not on tensors");
  FailureOr<SmallVector<Value>> results = op.decomposeOperation(rewriter);
  if (failed(results))
    return failure();
  rewriter.replaceOp(op, *results);
  return success();
}

static LogicalResult splatToFill(tensor::SplatOp op,
                                 PatternRewriter &rewriter) {
  Value init = tensor::EmptyOp::create(rewriter, op.getLoc(), op.getType(),
                                       op.getDynamicSizes());
  rewriter.replaceOpWithNewOp<linalg::FillOp>(op, op.getInput(), init);
  return success();
}

/// A stated mode lowers to constrained intrinsics, even if it is the usual one.
static LogicalResult dropUsualRoundingMode(arith::TruncFOp op,
                                           PatternRewriter &rewriter) {
  if (op.getRoundingmode() != arith::RoundingMode::to_nearest_even)
    return rewriter.notifyMatchFailure(op, "not the usual mode");
  rewriter.modifyOpInPlace(op, [&] { op.removeRoundingmodeAttr(); });
  return success();
}

/// An init that is never read gives only a shape; it need not be computed.
static LogicalResult dropUnreadInits(linalg::GenericOp op,
                                     PatternRewriter &rewriter) {
  if (!op.hasPureTensorSemantics() || op.getNumReductionLoops() != 0)
    return rewriter.notifyMatchFailure(op, "the inits may be the result");
  for (OpOperand &init : op.getDpsInitsMutable()) {
    if (op.payloadUsesValueFromOperand(&init) ||
        !op.getMatchingIndexingMap(&init).isPermutation() ||
        init.get().getDefiningOp<tensor::EmptyOp>())
      continue;
    auto type = cast<RankedTensorType>(init.get().getType());
    Value empty = tensor::EmptyOp::create(
        rewriter, op.getLoc(), type,
        tensor::createDynamicDimValues(rewriter, op.getLoc(), init.get()));
    rewriter.modifyOpInPlace(op, [&] { init.set(empty); });
    return success();
  }
  return rewriter.notifyMatchFailure(op, "every init is read or empty");
}

/// NaN and infinity must reach the output, whatever the front end assumed.
static void dropFastMath(arith::ArithFastMathInterface op) {
  if (op.getFastMathFlagsAttr())
    op->setAttr(op.getFastMathAttrName(),
                arith::FastMathFlagsAttr::get(op.getContext(),
                                              arith::FastMathFlags::none));
}

namespace {
struct Generalize : OpInterfaceRewritePattern<linalg::LinalgOp> {
  using OpInterfaceRewritePattern::OpInterfaceRewritePattern;
  LogicalResult matchAndRewrite(linalg::LinalgOp op,
                                PatternRewriter &rewriter) const override {
    if (op->getNumResults() == 1 && getSplatValue(op->getResult(0)))
      return rewriter.notifyMatchFailure(op, "a constant needs no kernel");
    return linalg::generalizeNamedOp(rewriter, op);
  }
};

struct NormalizePass : moe::impl::NormalizePassBase<NormalizePass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add<Generalize>(&getContext());
    patterns.add(accumulateInF32);
    patterns.add(decomposeSoftmax);
    patterns.add(splatToFill);
    patterns.add(dropUnreadInits);
    patterns.add(dropUsualRoundingMode);
    linalg::populateElementwiseToLinalgConversionPatterns(patterns);
    linalg::populateInlineConstantOperandsPatterns(patterns);
    populateResolveDimPatterns(patterns);
    if (failed(rewriteFully(getOperation(), std::move(patterns))))
      signalPassFailure();
    getOperation().walk(dropFastMath);
  }
};
} // namespace
