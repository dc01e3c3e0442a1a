// Finds products, and makes a matmul stage of each.

#include "MatmulStages.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

static bool isStageFloat(Value value) {
  return isa<Float32Type, BFloat16Type, Float16Type>(
      getElementTypeOrSelf(value));
}

static Value widen(OpBuilder &b, Value value) {
  if (value.getType().isF32())
    return value;
  return arith::ExtFOp::create(b, value.getLoc(), b.getF32Type(), value);
}

static Value skipWidening(Value value) {
  auto widening = value.getDefiningOp<arith::ExtFOp>();
  return widening ? widening.getIn() : value;
}

/// Replaces `op` by a stage that adds its one input, if any, to the sum.
static void replaceByStage(Operation *op, const StageOperands &operands,
                           PatternRewriter &rewriter) {
  Location loc = op->getLoc();
  Type type = op->getResult(0).getType(), element = getElementTypeOrSelf(type);
  auto epilogue = [&](ValueRange sums, ValueRange ins) -> Value {
    Value sum = sums[0];
    if (!ins.empty())
      sum = arith::AddFOp::create(rewriter, loc, sum, widen(rewriter, ins[0]));
    if (element.isF32())
      return sum;
    return arith::TruncFOp::create(rewriter, loc, element, sum);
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

/// Whether the body is `sum + a * b` in f32, with `a` and `b` perhaps widened.
static bool isMultiplyAdd(Block &body) {
  auto add = body.back().getOperand(0).getDefiningOp<arith::AddFOp>();
  Value sum = body.getArgument(2);
  if (!add || !sum.getType().isF32() ||
      !llvm::is_contained(add->getOperands(), sum))
    return false;
  Value term = add.getLhs() == sum ? add.getRhs() : add.getLhs();
  auto product = term.getDefiningOp<arith::MulFOp>();
  if (!product)
    return false;
  Value factors[] = {skipWidening(product.getLhs()),
                     skipWidening(product.getRhs())};
  return llvm::is_contained(factors, body.getArgument(0)) &&
         llvm::is_contained(factors, body.getArgument(1));
}

static LogicalResult stageDenseMatmul(linalg::GenericOp op,
                                      PatternRewriter &rewriter) {
  if (!op.hasPureTensorSemantics() || op.getNumDpsInputs() != 2 ||
      op.getNumResults() != 1 || op.getNumLoops() != 3 ||
      op.getNumReductionLoops() != 1 || !isMultiplyAdd(*op.getBody()) ||
      !llvm::all_of(op.getInputs(), isStageFloat))
    return rewriter.notifyMatchFailure(op, "not a product of two matrices");
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  SmallVector<unsigned> reductions;
  op.getReductionDims(reductions);
  AffineExpr depth = rewriter.getAffineDimExpr(reductions.front());
  if (maps[2].getNumResults() != 2 || !maps[2].isProjectedPermutation() ||
      maps[2].isFunctionOfDim(reductions.front()))
    return rewriter.notifyMatchFailure(op, "the result is not a matrix");
  AffineExpr row = maps[2].getResult(0), column = maps[2].getResult(1);

  auto reads = [&](unsigned input, AffineExpr first, AffineExpr second) {
    return maps[input].getResults() == ArrayRef<AffineExpr>{first, second};
  };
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
  auto splat = dyn_cast_or_null<FloatAttr>(getSplatValue(init));
  if (!splat || !splat.getValue().isZero())
    operands.addInput(init,
                      getStageMap(op.getContext(),
                                  {MatmulStageOp::Row, MatmulStageOp::Column}));
  replaceByStage(op, operands, rewriter);
  return success();
}

namespace {
/// A tensor that is another one, perhaps widened, with its axes permuted.
struct Copy {
  Value source;
  bool transposed; ///< The last two axes are swapped.
};
} // namespace

static std::optional<Copy> matchCopy(Value tensor) {
  auto op = tensor.getDefiningOp<linalg::GenericOp>();
  if (!op || op.getNumDpsInputs() != 1 || op.getNumResults() != 1 ||
      !op.isAllParallelLoops() || !isStageFloat(op.getOperand(0)) ||
      skipWidening(op.getBody()->back().getOperand(0)) !=
          op.getBody()->getArgument(0))
    return std::nullopt;
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  auto from = llvm::to_vector(maps[0].getResults());
  auto to = llvm::to_vector(maps[1].getResults());
  bool transposed = from != to;
  if (transposed)
    std::swap(to.back(), to[to.size() - 2]);
  if (from != to || !maps[1].isPermutation() || !resolveView(op.getOperand(0)))
    return std::nullopt;
  return Copy{op.getOperand(0), transposed};
}

/// Kernels widen as they load, and read weights in either orientation.
static LogicalResult foldCopies(MatmulStageOp op, PatternRewriter &rewriter) {
  if (std::optional<Copy> copy = matchCopy(op.getLhs());
      copy && !copy->transposed) {
    rewriter.modifyOpInPlace(op,
                             [&] { op.getLhsMutable().assign(copy->source); });
    return success();
  }
  std::optional<Copy> copy = matchCopy(op.getWeights().front());
  if (!copy || op.getWeights().size() != 1 ||
      !cast<ShapedType>(copy->source.getType()).hasStaticShape())
    return rewriter.notifyMatchFailure(op, "no operand is a copy");
  rewriter.modifyOpInPlace(op, [&] {
    op.getWeightsMutable().assign(copy->source);
    if (copy->transposed)
      op.setLayout(op.getLayout() == Layout::OutIn ? Layout::InOut
                                                   : Layout::OutIn);
  });
  return success();
}

static LogicalResult foldGather(MatmulStageOp op, PatternRewriter &rewriter) {
  auto gather = op.getLhs().getDefiningOp<GatherOp>();
  if (!gather || op.getSources())
    return rewriter.notifyMatchFailure(op, "the rows are not gathered");
  auto route = gather.getSources().getDefiningOp<RouteOp>();
  if (!route || route.getCounts() != op.getCounts())
    return rewriter.notifyMatchFailure(op, "a live row may have no source");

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
      op, operands.build(rewriter, op.getLoc(), op.getType(0), epilogue));
  return success();
}

void moe::populateProductPatterns(RewritePatternSet &patterns) {
  patterns.add(stageExpertMatmul);
  patterns.add(stageDenseMatmul);
  patterns.add(foldCopies);
  patterns.add(foldGather);
}
