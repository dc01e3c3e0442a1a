// Recognises the generics that passes treat specially.

#include "Matchers.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

bool moe::isStageFloat(Value value) {
  Type element = getElementTypeOrSelf(value);
  return element.isF32() || isNarrow(element);
}

Value moe::skipWidening(Value value) {
  while (auto widening = value.getDefiningOp<arith::ExtFOp>())
    value = widening.getIn();
  return value;
}

bool moe::hasPlainBody(linalg::GenericOp op) {
  auto isLocal = [&](Value value) {
    return value.getParentBlock() == op.getBody() ||
           matchPattern(value, m_Constant());
  };
  return llvm::all_of(*op.getBody(), [&](Operation &inner) {
    return (isa<arith::ArithDialect, math::MathDialect>(inner.getDialect()) ||
            isa<RoundedOp, linalg::YieldOp>(inner)) &&
           llvm::all_of(inner.getOperands(), isLocal);
  });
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

bool Contraction::reads(unsigned input, AffineExpr first,
                        AffineExpr second) const {
  return linalg::GenericOp(op).getIndexingMapsArray()[input].getResults() ==
         ArrayRef<AffineExpr>{first, second};
}

std::optional<Contraction> moe::matchContraction(Operation *candidate) {
  auto op = dyn_cast<linalg::GenericOp>(candidate);
  if (!op || !op.hasPureTensorSemantics() || op.getNumDpsInputs() != 2 ||
      op.getNumResults() != 1 || op.getNumLoops() != 3 ||
      op.getNumReductionLoops() != 1 || !isMultiplyAdd(*op.getBody()) ||
      !llvm::all_of(op.getInputs(), isStageFloat))
    return std::nullopt;
  AffineMap result = op.getIndexingMapsArray().back();
  SmallVector<unsigned> reductions;
  op.getReductionDims(reductions);
  if (result.getNumResults() != 2 || !result.isProjectedPermutation() ||
      result.isFunctionOfDim(reductions.front()))
    return std::nullopt;
  return Contraction{op, result.getResult(0), result.getResult(1),
                     getAffineDimExpr(reductions.front(), op.getContext())};
}

std::optional<std::array<Value, 2>> moe::matchOuterProduct(Operation *op) {
  std::optional<Contraction> product = matchContraction(op);
  if (!product)
    return std::nullopt;
  unsigned lhs = product->reads(0, product->depth, product->row) ? 0 : 1;
  auto hasStaticWidth = [](Type type) {
    return cast<ShapedType>(type).getDimSize(1) > 0;
  };
  if (!product->reads(lhs, product->depth, product->row) ||
      !product->reads(1 - lhs, product->depth, product->column) ||
      !llvm::all_of(op->getOperandTypes(), hasStaticWidth) ||
      !cast<ShapedType>(op->getResultTypes()[0]).hasStaticShape())
    return std::nullopt;
  return std::array{op->getOperand(lhs), op->getOperand(1 - lhs)};
}

std::optional<Copy> moe::matchCopy(Value tensor) {
  auto op = tensor.getDefiningOp<linalg::GenericOp>();
  if (!op || op.getNumDpsInputs() != 1 || op.getNumResults() != 1 ||
      !op.isAllParallelLoops() || !isStageFloat(op.getOperand(0)))
    return std::nullopt;
  Value element = op.getBody()->back().getOperand(0);
  auto rounding = element.getDefiningOp<arith::TruncFOp>();
  if (rounding && !rounding.getRoundingmode())
    element = rounding.getIn();
  if (skipWidening(element) != op.getBody()->getArgument(0))
    return std::nullopt;
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  auto from = llvm::to_vector(maps[0].getResults());
  auto to = llvm::to_vector(maps[1].getResults());
  bool transposed = from != to && to.size() >= 2;
  if (transposed)
    std::swap(to.back(), to[to.size() - 2]);
  if (from != to || !maps[1].isPermutation() || !resolveView(op.getOperand(0)))
    return std::nullopt;
  return Copy{op.getOperand(0), transposed, !rounding};
}

/// Adds `factor` times `value` to the arguments' `factors`, if it is linear in
/// them. A value that is used twice is refused, which bounds the work.
static bool addLinear(Value value, double factor, Block &body,
                      MutableArrayRef<double> factors) {
  if (value.getParentBlock() != &body)
    return false;
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    if (argument.getArgNumber() >= factors.size())
      return false;
    factors[argument.getArgNumber()] += factor;
    return true;
  }
  Operation *op = value.getDefiningOp();
  auto add = [&](unsigned operand, double times) {
    return addLinear(op->getOperand(operand), factor * times, body, factors);
  };
  auto getConstant = [&](unsigned operand) -> std::optional<double> {
    FloatAttr constant;
    if (!matchPattern(op->getOperand(operand), m_Constant(&constant)))
      return std::nullopt;
    return constant.getValueAsDouble();
  };
  return value.hasOneUse() &&
         TypeSwitch<Operation *, bool>(op)
             .Case<arith::ExtFOp, arith::TruncFOp>(
                 [&](auto) { return add(0, 1); })
             .Case([&](arith::NegFOp) { return add(0, -1); })
             .Case([&](arith::AddFOp) { return add(0, 1) && add(1, 1); })
             .Case([&](arith::SubFOp) { return add(0, 1) && add(1, -1); })
             .Case([&](arith::MulFOp) {
               unsigned scale = getConstant(0) ? 0 : 1;
               return getConstant(scale) && add(1 - scale, *getConstant(scale));
             })
             .Case([&](arith::DivFOp) {
               return getConstant(1) && add(0, 1 / *getConstant(1));
             })
             .Default(false);
}

std::optional<SmallVector<double>> moe::matchLinear(linalg::GenericOp op) {
  SmallVector<double> factors(op.getNumDpsInputs());
  if (op.getNumResults() != 1 || !op.isAllParallelLoops() ||
      !llvm::all_of(op.getInputs(), isStageFloat) ||
      !llvm::all_of(op.getIndexingMapsArray(),
                    std::mem_fn(&AffineMap::isIdentity)) ||
      !addLinear(op.getBody()->back().getOperand(0), 1, *op.getBody(), factors))
    return std::nullopt;
  return factors;
}

bool moe::isSumOfTwo(linalg::GenericOp op) {
  return matchLinear(op) == SmallVector<double>{1, 1};
}
