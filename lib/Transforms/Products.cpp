// Finds products, and makes a matmul stage of each.

#include "Matchers.h"
#include "MatmulStages.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

static Value widen(OpBuilder &b, Value value) {
  if (value.getType().isF32())
    return value;
  return arith::ExtFOp::create(b, value.getLoc(), b.getF32Type(), value);
}

/// Replaces `op` by a stage that adds its one input, if any, to the sum.
static void replaceByStage(Operation *op, const StageOperands &operands,
                           PatternRewriter &rewriter) {
  Location loc = op->getLoc();
  Type type = op->getResult(0).getType(), element = getElementTypeOrSelf(type);
  auto epilogue = [&](ValueRange sums, ValueRange ins) -> SmallVector<Value> {
    Value sum = sums[0];
    if (!ins.empty())
      sum = arith::AddFOp::create(rewriter, loc, sum, widen(rewriter, ins[0]));
    if (element.isF32())
      return {sum};
    return {arith::TruncFOp::create(rewriter, loc, element, sum)};
  };
  rewriter.replaceOp(op, operands.build(rewriter, loc, type, epilogue));
}

static LogicalResult stageExpertMatmul(ExpertMatmulOp op,
                                       PatternRewriter &rewriter) {
  StageOperands operands;
  operands.lhs = op.getRows();
  operands.weights = {op.getWeights()};
  operands.counts = op.getCounts();
  operands.layout = op.getLayout();
  if (op.getBias())
    operands.addInput(op.getBias(),
                      getStageMap(op.getContext(), {MatmulStageOp::Expert,
                                                    MatmulStageOp::Column}));
  replaceByStage(op, operands, rewriter);
  return success();
}

static LogicalResult stageDenseMatmul(linalg::GenericOp op,
                                      PatternRewriter &rewriter) {
  std::optional<Contraction> product = matchContraction(op);
  if (!product)
    return rewriter.notifyMatchFailure(op, "not a product of two matrices");
  AffineExpr row = product->row, column = product->column,
             depth = product->depth;
  auto reads = std::bind_front(&Contraction::reads, *product);
  unsigned lhs = reads(0, row, depth) ? 0 : 1, rhs = 1 - lhs;
  auto weights = dyn_cast<RankedTensorType>(op.getOperand(rhs).getType());
  if (!reads(lhs, row, depth) ||
      !(reads(rhs, column, depth) || reads(rhs, depth, column)) ||
      !weights.hasStaticShape() || weights.getNumElements() == 0 ||
      cast<ShapedType>(op.getOperand(lhs).getType()).isDynamicDim(1) ||
      cast<ShapedType>(op.getType(0)).isDynamicDim(1))
    return rewriter.notifyMatchFailure(op, "not rows times static weights");

  StageOperands operands;
  operands.lhs = op.getOperand(lhs);
  operands.weights = {op.getOperand(rhs)};
  operands.layout = reads(rhs, column, depth) ? Layout::OutIn : Layout::InOut;
  Value init = op.getOutputs().front();
  if (!isZeros(init))
    operands.addInput(init,
                      getStageMap(op.getContext(),
                                  {MatmulStageOp::Row, MatmulStageOp::Column}));
  replaceByStage(op, operands, rewriter);
  return success();
}

/// Kernels widen as they load, and read weights in either orientation.
static LogicalResult foldCopies(MatmulStageOp op, PatternRewriter &rewriter) {
  if (std::optional<Copy> copy = matchCopy(op.getLhs());
      copy && copy->isExact && !copy->transposed && !op.getSecondLhs()) {
    rewriter.modifyOpInPlace(op,
                             [&] { op.getLhsMutable().assign(copy->source); });
    return success();
  }
  std::optional<Copy> copy = matchCopy(op.getWeights().front());
  if (!copy || !copy->isExact || op.getWeights().size() != 1 ||
      !cast<ShapedType>(copy->source.getType()).hasStaticShape())
    return rewriter.notifyMatchFailure(op, "no operand is a copy");
  rewriter.modifyOpInPlace(op, [&] {
    op.getWeightsMutable().assign(copy->source);
    if (copy->transposed)
      op.setLayout(flip(op.getLayout()));
  });
  return success();
}

GatherOp moe::getOwnGather(Value rows, Value counts) {
  auto gather = rows.getDefiningOp<GatherOp>();
  auto route = gather ? gather.getSources().getDefiningOp<RouteOp>() : nullptr;
  return route && route.getCounts() == counts ? gather : nullptr;
}

static LogicalResult foldGather(MatmulStageOp op, PatternRewriter &rewriter) {
  GatherOp gather = getOwnGather(op.getLhs(), op.getCounts());
  if (!gather || op.getSources() || op.getSecondLhs())
    return rewriter.notifyMatchFailure(op, "the rows are not gathered");

  StageOperands operands(op);
  operands.lhs = gather.getX();
  operands.sources = gather.getSources();
  operands.k = gather.getK();
  // (w·x)·W = w·(x·W), so a weight on the input moves to the sums.
  std::optional<unsigned> weight;
  if (gather.getWeights())
    weight = operands.addInput(
        gather.getWeights(),
        getStageMap(op.getContext(),
                    {MatmulStageOp::Token, MatmulStageOp::Choice}));
  auto epilogue = [&](ValueRange sums, ValueRange ins) {
    SmallVector<Value> arguments(sums);
    if (weight)
      for (Value &sum : arguments)
        sum = arith::MulFOp::create(rewriter, gather.getLoc(), sum,
                                    widen(rewriter, ins[*weight]));
    llvm::append_range(arguments, ins.take_front(op.getIns().size()));
    return inlineBody(rewriter, *op.getBody(), arguments);
  };
  rewriter.replaceOp(
      op, operands.build(rewriter, op.getLoc(), op.getResultTypes(), epilogue));
  return success();
}

/// The stage that `tensor` is the only use of, if it is a product and no more.
static MatmulStageOp getBareProduct(Value tensor) {
  auto op = tensor.getDefiningOp<MatmulStageOp>();
  if (!op || !op->hasOneUse() || !op.hasPlainResult() || op.getSources() ||
      op.getZeroDeadRows() || op.getWeights().size() != 1 ||
      !op.getIns().empty())
    return nullptr;
  Value element = op.getBody()->back().getOperand(0);
  if (auto rounding = element.getDefiningOp<arith::TruncFOp>())
    element = rounding.getIn();
  return isa<BlockArgument>(element) ? op : nullptr;
}

/// One sum spares the first product a trip through memory.
static LogicalResult addProducts(linalg::GenericOp op,
                                 PatternRewriter &rewriter) {
  if (!isSumOfTwo(op) || !isStageFloat(op.getResult(0)))
    return rewriter.notifyMatchFailure(op, "not a sum");
  MatmulStageOp a = getBareProduct(op.getOperand(0));
  MatmulStageOp b = getBareProduct(op.getOperand(1));
  if (!a || !b || a.getCounts() != b.getCounts() ||
      a.getLayout() != b.getLayout() ||
      a.getWeightsType() != b.getWeightsType() ||
      a.getLhs().getType() != b.getLhs().getType())
    return rewriter.notifyMatchFailure(op, "not of two like products");
  StageOperands operands(a);
  operands.secondLhs = b.getLhs();
  operands.weights.push_back(b.getWeights().front());
  replaceByStage(op, operands, rewriter);
  return success();
}

void moe::populateProductSumPatterns(RewritePatternSet &patterns) {
  patterns.add(addProducts);
}

void moe::populateProductPatterns(RewritePatternSet &patterns) {
  patterns.add(stageExpertMatmul);
  patterns.add(stageDenseMatmul);
  patterns.add(foldCopies);
  patterns.add(foldGather);
}
