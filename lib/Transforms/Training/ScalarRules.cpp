// The derivatives of the ops in a generic's body.

#include "Rules.h"
#include "moe/Transforms/Operands.h"

#include <numbers>

using namespace mlir;
using namespace moe;
using std::numbers::inv_sqrtpi, std::numbers::ln10, std::numbers::ln2;

namespace {
/// A float of the body, or a literal that takes the type of the one it meets.
struct Real {
  Real(double literal = 0) : literal(literal) {}
  Real(GenericBuilder &b, Value value) : b(&b), value(value) {}

  Value like(Real other) const {
    return b ? value
             : other.b->constant(
                   other.b->getFloatAttr(other.value.getType(), literal));
  }

  GenericBuilder *b = nullptr;
  Value value;
  double literal = 0;
};

/// The gradient `d` of an op's result `r`, and its operands.
struct Point {
  Real d, r, x, y, z;
};

/// The terms of the first operands' gradients.
using Terms = SmallVector<Real, 3>;
} // namespace

template <typename Op>
static Real apply(Real x) {
  return {*x.b, Op::create(*x.b, x.value)};
}

template <typename Op, auto... Predicate>
static Real apply(Real x, Real y) {
  GenericBuilder &b = x.b ? *x.b : *y.b;
  Value lhs = x.like(y), rhs = y.like(x);
  return {b, b.createOrFold<Op>(Predicate..., lhs, rhs)};
}

static Real operator+(Real x, Real y) { return apply<arith::AddFOp>(x, y); }
static Real operator-(Real x, Real y) { return apply<arith::SubFOp>(x, y); }
static Real operator*(Real x, Real y) { return apply<arith::MulFOp>(x, y); }
static Real operator/(Real x, Real y) { return apply<arith::DivFOp>(x, y); }
static Real operator-(Real x) { return apply<arith::NegFOp>(x); }
static Real root(Real x) { return apply<math::SqrtOp>(x); }
static Real gaussian(Real x) { return apply<math::ExpOp>(-(x * x)); }
static Real sign(Real x) { return apply<math::CopySignOp>(1, x); }

static Real equals(Real x, Real y) {
  return apply<arith::CmpFOp, arith::CmpFPredicate::OEQ>(x, y);
}

static Real choose(Real condition, Real ifTrue, Real ifFalse) {
  Value first = ifTrue.like(ifFalse), second = ifFalse.like(ifTrue);
  return {*condition.b, condition.b->select(condition.value, first, second)};
}

/// d · slope, or 0 where d is, even if the slope has overflowed. Otherwise
/// x / (1 + exp(-x)) would have the gradient NaN below -88.
static Real chain(Real d, Real slope) {
  Real product = d * slope;
  return choose(equals(d, 0), 0, product);
}

template <typename Op, auto Derive>
static LogicalResult applyFormula(GenericBuilder &b, Op op,
                                  Adjoints &adjoints) {
  Value result = op->getResult(0);
  auto read = [&](Value value) {
    return Real(b, isa<FloatType>(value.getType()) ? widenScalar(b, value)
                                                   : value);
  };
  if (!isa<FloatType>(result.getType()))
    return op->emitOpError("has no rule of differentiation for ")
           << result.getType();
  Point point{{b, adjoints.get(b, result)}, read(result)};
  for (auto [operand, value] :
       llvm::zip(std::array{&point.x, &point.y, &point.z}, op->getOperands()))
    *operand = read(value);
  for (auto [operand, term] : llvm::zip(op->getOperands(), Derive(point)))
    if (term.value)
      adjoints.add(operand, [&] {
        return b.convert(term.value, getWideType(operand.getType()));
      });
  return success();
}

template <typename... Ops, typename Derive>
static void attachTerms(MLIRContext &context, Derive) {
  (attachRule<Ops, applyFormula<Ops, Derive{}>>(context), ...);
}

/// For a function of one operand, whose slope follows from that and the result.
template <typename Op, typename Slope>
static void attachSlope(MLIRContext &context, Slope) {
  attachTerms<Op>(context,
                  [](Point p) { return Terms{chain(p.d, Slope{}(p.x, p.r))}; });
}

/// Two operands that tie share the gradient. One that ties with a constant gets
/// none, as with ReLU at 0.
template <typename Op>
static LogicalResult differentiateExtremum(GenericBuilder &b, Op op,
                                           Adjoints &adjoints) {
  Real d(b, adjoints.get(b, op)), result(b, op);
  for (auto [own, other] : {std::pair(op.getLhs(), op.getRhs()),
                            std::pair(op.getRhs(), op.getLhs())})
    adjoints.add(own, [&] {
      Real share = matchPattern(other, m_Constant()) ? 0 : d * 0.5;
      Real ifChosen = choose(equals({b, own}, {b, other}), share, d);
      return choose(equals({b, own}, result), ifChosen, 0).value;
    });
  return success();
}

/// Repeats the branch that is taken, and sweeps back through it.
static LogicalResult differentiateBranch(GenericBuilder &b, scf::IfOp op,
                                         Adjoints &adjoints) {
  SetVector<Value> inputs = getInputs(op);
  inputs.remove_if([&](Value input) { return !adjoints.isActive(input); });
  for (Value input : inputs)
    if (!isa<FloatType>(input.getType()))
      return op.emitOpError("has no rule of differentiation for a branch that "
                            "reads ")
             << input.getType();
  auto gradients = llvm::map_to_vector(
      op.getResults(), [&](Value result) { return adjoints.get(b, result); });
  auto types = llvm::map_to_vector(
      inputs, [](Value input) { return getWideType(input.getType()); });
  auto branch =
      scf::IfOp::create(b, types, op.getCondition(),
                        /*addThenBlock=*/false, /*addElseBlock=*/false);
  for (auto [from, to] : llvm::zip(op->getRegions(), branch->getRegions())) {
    IRMapping mapping;
    from.cloneInto(&to, mapping);
    Operation *yield = to.front().getTerminator();
    SmallVector<Operation *> ops = listOps(to.front());
    GenericBuilder inside(op.getLoc(), yield);
    Adjoints inner(&adjoints);
    inner.follow(ops);
    for (auto [value, gradient] : llvm::zip(yield->getOperands(), gradients))
      inner.add(value, [&] { return gradient; });
    if (failed(inner.propagate(inside, ops)))
      return failure();
    yield->setOperands(llvm::map_to_vector(inputs, [&](Value input) {
      Value term = inner.get(inside, input);
      return term
                 ? term
                 : inside.constant(b.getZeroAttr(getWideType(input.getType())));
    }));
  }
  for (auto [input, term] : llvm::zip_equal(inputs, branch.getResults()))
    adjoints.add(input, [&] { return term; });
  return success();
}

static void attachArithmetic(MLIRContext &c) {
  attachTerms<arith::AddFOp>(c, [](Point p) { return Terms{p.d, p.d}; });
  attachTerms<arith::SubFOp>(c, [](Point p) { return Terms{p.d, -p.d}; });
  attachTerms<arith::NegFOp>(c, [](Point p) { return Terms{-p.d}; });
  attachTerms<arith::MulFOp>(
      c, [](Point p) { return Terms{p.d * p.y, p.d * p.x}; });
  attachTerms<math::FmaOp>(
      c, [](Point p) { return Terms{p.d * p.y, p.d * p.x, p.d}; });
  attachTerms<arith::DivFOp>(c, [](Point p) {
    Real quotient = p.d / p.y;
    return Terms{quotient, -(quotient * p.r)};
  });
  attachTerms<arith::ExtFOp, arith::TruncFOp, RoundedOp>(
      c, [](Point p) { return Terms{p.d}; });
  attachTerms<arith::SelectOp>(c, [](Point p) {
    return Terms{{}, choose(p.x, p.d, 0), choose(p.x, 0, p.d)};
  });
  attachTerms<math::AbsFOp>(c, [](Point p) {
    Real away = p.d * sign(p.x);
    return Terms{choose(equals(p.x, 0), 0, away)};
  });
  attachTerms<math::CopySignOp>(c, [](Point p) {
    Real first = p.d * sign(p.x);
    return Terms{first * sign(p.y)};
  });
  attachTerms<math::CeilOp, math::FloorOp, math::RoundOp, math::RoundEvenOp,
              math::TruncOp>(c, [](Point) { return Terms{}; });
  [&]<typename... Ops>(std::tuple<Ops...>) {
    (attachRule<Ops, differentiateExtremum<Ops>>(c), ...);
  }(std::tuple<arith::MaximumFOp, arith::MaxNumFOp, arith::MinimumFOp,
               arith::MinNumFOp>());
}

static void attachPowers(MLIRContext &c) {
  attachSlope<math::ExpOp>(c, [](Real, Real r) { return r; });
  attachSlope<math::Exp2Op>(c, [](Real, Real r) { return r * ln2; });
  attachSlope<math::ExpM1Op>(c, [](Real, Real r) { return r + 1; });
  attachSlope<math::LogOp>(c, [](Real x, Real) { return 1 / x; });
  attachSlope<math::Log2Op>(c, [](Real x, Real) { return 1 / ln2 / x; });
  attachSlope<math::Log10Op>(c, [](Real x, Real) { return 1 / ln10 / x; });
  attachSlope<math::Log1pOp>(c, [](Real x, Real) { return 1 / (x + 1); });
  attachSlope<math::SqrtOp>(c, [](Real, Real r) { return 0.5 / r; });
  attachSlope<math::RsqrtOp>(c, [](Real, Real r) { return r * r * r * -0.5; });
  attachSlope<math::CbrtOp>(c, [](Real, Real r) { return 1.0 / 3 / (r * r); });
  attachTerms<math::PowFOp>(c, [](Point p) {
    Real lower = apply<math::PowFOp>(p.x, p.y - 1);
    Real byBase = chain(p.d, chain(p.y, lower));
    return Terms{byBase, chain(p.d, chain(p.r, apply<math::LogOp>(p.x)))};
  });
  attachTerms<math::FPowIOp>(c, [](Point p) {
    GenericBuilder &b = *p.d.b;
    Value one = b.constant(b.getOneAttr(p.y.value.getType()));
    Value less = b.createOrFold<arith::SubIOp>(p.y.value, one);
    Real power(b, arith::SIToFPOp::create(b, p.x.value.getType(), p.y.value));
    Real lower(b, math::FPowIOp::create(b, p.x.value, less));
    return Terms{chain(p.d, chain(power, lower))};
  });
}

static void attachOtherFunctions(MLIRContext &c) {
  using namespace math;
  attachSlope<SinOp>(c, [](Real x, Real) { return apply<CosOp>(x); });
  attachSlope<CosOp>(c, [](Real x, Real) { return -apply<SinOp>(x); });
  attachSlope<TanOp>(c, [](Real, Real r) { return 1 + r * r; });
  attachSlope<AsinOp>(c, [](Real x, Real) { return 1 / root(1 - x * x); });
  attachSlope<AcosOp>(c, [](Real x, Real) { return -1 / root(1 - x * x); });
  attachSlope<AtanOp>(c, [](Real x, Real) { return 1 / (1 + x * x); });
  attachSlope<SinhOp>(c, [](Real x, Real) { return apply<CoshOp>(x); });
  attachSlope<CoshOp>(c, [](Real x, Real) { return apply<SinhOp>(x); });
  attachSlope<TanhOp>(c, [](Real, Real r) { return 1 - r * r; });
  attachSlope<AsinhOp>(c, [](Real x, Real) { return 1 / root(x * x + 1); });
  attachSlope<AcoshOp>(c, [](Real x, Real) { return 1 / root(x * x - 1); });
  attachSlope<AtanhOp>(c, [](Real x, Real) { return 1 / (1 - x * x); });
  attachSlope<ErfOp>(c,
                     [](Real x, Real) { return 2 * inv_sqrtpi * gaussian(x); });
  attachSlope<ErfcOp>(
      c, [](Real x, Real) { return -2 * inv_sqrtpi * gaussian(x); });
  attachTerms<Atan2Op>(c, [](Point p) {
    Real square = p.x * p.x, norm = square + p.y * p.y;
    return Terms{chain(p.d, p.y / norm), chain(p.d, -p.x / norm)};
  });
}

void moe::attachScalarRules(MLIRContext &context) {
  attachArithmetic(context);
  attachPowers(context);
  attachOtherFunctions(context);
  attachRule<scf::IfOp, differentiateBranch>(context);
}
