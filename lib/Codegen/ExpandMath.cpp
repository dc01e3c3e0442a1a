// Turns math functions and bf16 conversions into plain arithmetic.

#include "moe/Codegen/Passes.h"
#include "moe/Codegen/Target.h"
#include "moe/Transforms/Rewrite.h"

#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"

namespace moe {
#define GEN_PASS_DEF_EXPANDMATHPASS
#include "moe/Codegen/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

static Value buildConstant(ImplicitLocOpBuilder &b, Type type, double value) {
  TypedAttr attr = b.getFloatAttr(getElementTypeOrSelf(type), value);
  if (auto vector = dyn_cast<VectorType>(type))
    attr = DenseElementsAttr::get(vector, attr);
  return arith::ConstantOp::create(b, attr);
}

/// exp(y · log|x|), with the signs and special cases that upstream leaves out.
static LogicalResult expandPower(math::PowFOp op, PatternRewriter &rewriter) {
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  auto constant = [&](double value) {
    return buildConstant(b, op.getType(), value);
  };
  auto choose = [&](arith::CmpFPredicate predicate, Value lhs, Value rhs,
                    Value ifTrue, Value ifFalse) -> Value {
    Value test = arith::CmpFOp::create(b, predicate, lhs, rhs);
    return arith::SelectOp::create(b, test, ifTrue, ifFalse);
  };
  constexpr auto equal = arith::CmpFPredicate::OEQ;
  Value x = op.getLhs(), y = op.getRhs(), zero = constant(0), one = constant(1);
  Value logarithm = math::LogOp::create(b, math::AbsFOp::create(b, x));
  Value size = math::ExpOp::create(b, arith::MulFOp::create(b, y, logarithm));
  Value half = arith::MulFOp::create(b, y, constant(0.5));
  Value odd = arith::NegFOp::create(b, size);
  Value whole = choose(equal, half, math::FloorOp::create(b, half), size, odd);
  Value nan = constant(NAN);
  Value ofNegative = choose(equal, y, math::FloorOp::create(b, y), whole, nan);
  Value power = choose(arith::CmpFPredicate::OLT, x, zero, ofNegative, size);
  power = choose(equal, x, one, one, power);
  rewriter.replaceOp(op, choose(equal, y, zero, one, power));
  return success();
}

static LogicalResult expandLog10(math::Log10Op op, PatternRewriter &rewriter) {
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  Value natural = math::LogOp::create(b, op.getOperand());
  rewriter.replaceOpWithNewOp<arith::MulFOp>(
      op, natural, buildConstant(b, op.getType(), llvm::numbers::log10e));
  return success();
}

/// Replaces an f32 op that has the flag `afn` by `approximate` of each lane.
template <typename Op>
static LogicalResult
approximateLanes(Op op, PatternRewriter &rewriter,
                 function_ref<Value(ValueRange)> approximate) {
  if (!bitEnumContainsAll(op.getFastmath(), arith::FastMathFlags::afn) ||
      !getElementTypeOrSelf(op.getType()).isF32())
    return failure();
  auto type = dyn_cast<VectorType>(op.getType());
  if (!type) {
    rewriter.replaceOp(op, approximate(op->getOperands()));
    return success();
  }
  SmallVector<Value> lanes;
  for (int64_t lane = 0; lane < type.getNumElements(); ++lane)
    lanes.push_back(approximate(
        llvm::map_to_vector(op->getOperands(), [&](Value operand) -> Value {
          return vector::ExtractOp::create(rewriter, op.getLoc(), operand,
                                           lane);
        })));
  rewriter.replaceOpWithNewOp<vector::FromElementsOp>(op, type, lanes);
  return success();
}

static Value callNvvm(ImplicitLocOpBuilder &b, StringRef name, ValueRange in) {
  return LLVM::CallIntrinsicOp::create(b, b.getF32Type(),
                                       b.getStringAttr("llvm.nvvm." + name), in)
      .getResult(0);
}

static LogicalResult useQuickExp(math::ExpOp op, PatternRewriter &rewriter) {
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  return approximateLanes(op, rewriter, [&](ValueRange x) {
    Value log2e =
        arith::ConstantOp::create(b, b.getF32FloatAttr(llvm::numbers::log2ef));
    return callNvvm(b, "ex2.approx.ftz",
                    arith::MulFOp::create(b, x[0], log2e).getResult());
  });
}

/// Within 2 units in the last place for all normal operands, with no branch.
static LogicalResult useQuickDivision(arith::DivFOp op,
                                      PatternRewriter &rewriter) {
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  return approximateLanes(op, rewriter, [&](ValueRange operands) {
    return callNvvm(b, "div.full.ftz", operands);
  });
}

/// Once expanded, bf16 values are only moved about. LLVM's CPU back ends may do
/// even that through f32 and a library call, so they become i16.
static void holdBf16AsBits(Operation *op) {
  Type i16 = IntegerType::get(op->getContext(), 16);
  auto retype = [&](Value value) {
    Type type = value.getType();
    if (!getElementTypeOrSelf(type).isBF16())
      return false;
    auto vector = dyn_cast<VectorType>(type);
    value.setType(vector ? vector.clone(i16) : i16);
    // An intrinsic's signature is fixed.
    for (OpOperand &use : llvm::make_early_inc_range(value.getUses()))
      if (Operation *user = use.getOwner(); isa<LLVM::CallIntrinsicOp>(user)) {
        OpBuilder builder(user);
        use.set(LLVM::BitcastOp::create(builder, user->getLoc(), type, value));
      }
    return true;
  };
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (!retype(constant))
      return;
    if (auto elements = dyn_cast<DenseElementsAttr>(constant.getValue()))
      return constant.setValueAttr(elements.bitcast(i16));
    APInt bits =
        cast<FloatAttr>(constant.getValue()).getValue().bitcastToAPInt();
    return constant.setValueAttr(IntegerAttr::get(i16, bits));
  }
  llvm::for_each(op->getResults(), retype);
  for (Region &region : op->getRegions())
    for (Block &block : region)
      llvm::for_each(block.getArguments(), retype);
}

static WalkResult refuseRoundingMode(arith::TruncFOp op) {
  if (!op.getRoundingmode())
    return success();
  return emitError(op.getLoc(),
                   "cannot compile a rounding mode other than to_nearest_even");
}

/// Whether every target has instructions for `op`.
static bool isNative(Operation *op) {
  if (isa<arith::ExtFOp, arith::TruncFOp>(op)) {
    Type from = getElementTypeOrSelf(op->getOperand(0));
    Type to = getElementTypeOrSelf(op->getResult(0));
    return (from.isF32() || to.isF32()) &&
           isa<BFloat16Type, Float16Type, Float64Type>(from.isF32() ? to
                                                                    : from);
  }
  if (!isa<math::MathDialect>(op->getDialect()))
    return !isa<arith::RemFOp>(op);
  return isa<math::AbsFOp, math::AbsIOp, math::CeilOp, math::CopySignOp,
             math::CountLeadingZerosOp, math::CountTrailingZerosOp,
             math::CtPopOp, math::FloorOp, math::FmaOp, math::IsFiniteOp,
             math::IsInfOp, math::IsNaNOp, math::RoundEvenOp, math::RsqrtOp,
             math::SqrtOp, math::TruncOp>(op);
}

namespace {
struct ExpandMathPass : moe::impl::ExpandMathPassBase<ExpandMathPass> {
  using ExpandMathPassBase::ExpandMathPassBase;

  LogicalResult expand(LLVM::LLVMFuncOp function, bool onCuda) {
    if (function.walk(refuseRoundingMode).wasInterrupted())
      return failure();
    RewritePatternSet patterns(&getContext());
    populateMathAlgebraicSimplificationPatterns(patterns);
    patterns.add(expandPower, /*benefit=*/0);
    patterns.add(expandLog10);
    math::populateExpansionPatterns(
        patterns,
        {"acosh", "atanh", "cosh", "exp2", "fpowi", "round", "sinh", "tan"});
    populateMathPolynomialApproximationPatterns(
        patterns, [](StringRef name) { return name != "math.rsqrt"; });
    arith::populateCeilFloorDivExpandOpsPatterns(patterns);
    if (onCuda) {
      patterns.add(useQuickExp, /*benefit=*/2);
      patterns.add(useQuickDivision);
    } else {
      arith::populateExpandBFloat16Patterns(patterns);
    }
    if (failed(rewriteFully(function, std::move(patterns))))
      return failure();

    WalkResult checked = function.walk([](Operation *op) -> WalkResult {
      if (isNative(op))
        return success();
      return emitError(op->getLoc(), "cannot compile '")
             << op->getName() << "' on "
             << getElementTypeOrSelf(op->getOperand(0));
    });
    if (checked.wasInterrupted())
      return failure();
    if (onCuda)
      return success();
    SmallVector<Operation *> ops;
    function.walk([&](Operation *op) { ops.push_back(op); });
    llvm::for_each(ops, holdBf16AsBits);
    return success();
  }

  void runOnOperation() override {
    FailureOr<Target> machine = parseTarget(target, getOperation().getLoc());
    if (failed(machine))
      return signalPassFailure();
    WalkResult result = getOperation().walk([&](LLVM::LLVMFuncOp function) {
      return WalkResult(expand(function, machine->isCuda()));
    });
    if (result.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace
