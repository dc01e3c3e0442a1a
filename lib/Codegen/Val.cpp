// Arithmetic on the generated program's values, and access to its memory.

#include "KernelBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace moe;

Type Val::getElementType() const { return getElementTypeOrSelf(value); }

int Val::getLanes() const {
  auto type = isLiteral() ? nullptr : dyn_cast<VectorType>(getType());
  return type ? int(type.getNumElements()) : 1;
}

std::optional<int64_t> Val::getConstant() const {
  if (isLiteral())
    return literal;
  if (APInt constant;
      getLanes() == 1 && matchPattern(value, m_ConstantInt(&constant)))
    return constant.getSExtValue();
  return std::nullopt;
}

/// Gives both values one type. At least one is not a literal.
static KernelBuilder &unify(Val &a, Val &b) {
  if (a.isLiteral())
    return unify(b, a);
  KernelBuilder &kb = a.getBuilder();
  Type element = a.getElementType();
  if (!b.isLiteral() && b.getElementType() != element &&
      sizeOf(b.getElementType()) > sizeOf(element))
    element = b.getElementType();
  int lanes = std::max(a.getLanes(), b.getLanes());
  a = kb.splat(kb.convert(a, element), lanes);
  b = kb.splat(kb.convert(b, element), lanes);
  return kb;
}

template <typename IntegerOp, typename FloatOp = IntegerOp, typename Fold>
static Val binary(Val a, Val b, Fold fold) {
  if (a.isLiteral() && b.isLiteral())
    return int64_t(fold(*a.getConstant(), *b.getConstant()));
  KernelBuilder &kb = unify(a, b);
  if (isa<FloatType>(a.getElementType()))
    return kb.make<FloatOp>(Value(a), Value(b));
  return kb.make<IntegerOp>(Value(a), Value(b));
}

template <typename Fold>
static Val compare(Val a, Val b, arith::CmpIPredicate ofIntegers,
                   arith::CmpFPredicate ofFloats, Fold fold) {
  if (a.isLiteral() && b.isLiteral())
    return fold(*a.getConstant(), *b.getConstant());
  KernelBuilder &kb = unify(a, b);
  if (isa<FloatType>(a.getElementType()))
    return kb.make<arith::CmpFOp>(ofFloats, a, b);
  return kb.make<arith::CmpIOp>(ofIntegers, a, b);
}

Val moe::operator+(Val a, Val b) {
  return binary<arith::AddIOp, arith::AddFOp>(a, b, std::plus());
}
Val moe::operator-(Val a, Val b) {
  return binary<arith::SubIOp, arith::SubFOp>(a, b, std::minus());
}
Val moe::operator*(Val a, Val b) {
  return binary<arith::MulIOp, arith::MulFOp>(a, b, std::multiplies());
}
Val moe::operator/(Val a, Val b) {
  return binary<arith::DivUIOp, arith::DivFOp>(a, b, std::divides());
}
Val moe::operator%(Val a, Val b) {
  return binary<arith::RemUIOp>(a, b, std::modulus());
}
Val moe::operator&(Val a, Val b) {
  return binary<arith::AndIOp>(a, b, std::bit_and());
}
Val moe::operator|(Val a, Val b) {
  return binary<arith::OrIOp>(a, b, std::bit_or());
}
Val moe::operator^(Val a, Val b) {
  return binary<arith::XOrIOp>(a, b, std::bit_xor());
}
Val moe::operator<<(Val a, Val b) {
  return binary<arith::ShLIOp>(a, b, [](auto x, auto y) { return x << y; });
}
Val moe::operator>>(Val a, Val b) {
  return binary<arith::ShRSIOp>(a, b, [](auto x, auto y) { return x >> y; });
}
Val moe::min(Val a, Val b) {
  return binary<arith::MinSIOp, arith::MinimumFOp>(a, b, std::ranges::min);
}
Val moe::max(Val a, Val b) {
  return binary<arith::MaxSIOp, arith::MaximumFOp>(a, b, std::ranges::max);
}
Val moe::operator<(Val a, Val b) {
  return compare(a, b, arith::CmpIPredicate::slt, arith::CmpFPredicate::OLT,
                 std::less());
}
Val moe::operator<=(Val a, Val b) {
  return compare(a, b, arith::CmpIPredicate::sle, arith::CmpFPredicate::OLE,
                 std::less_equal());
}
Val moe::equal(Val a, Val b) {
  return compare(a, b, arith::CmpIPredicate::eq, arith::CmpFPredicate::OEQ,
                 std::equal_to());
}
Val moe::differ(Val a, Val b) {
  return compare(a, b, arith::CmpIPredicate::ne, arith::CmpFPredicate::ONE,
                 std::not_equal_to());
}

Val moe::select(Val condition, Val ifTrue, Val ifFalse) {
  if (condition.isLiteral())
    return *condition.getConstant() ? ifTrue : ifFalse;
  KernelBuilder &kb = condition.getBuilder();
  if (ifTrue.isLiteral() && ifFalse.isLiteral())
    ifTrue = kb.wrap(kb.materialize(ifTrue));
  unify(ifTrue, ifFalse);
  int lanes = std::max(condition.getLanes(), ifTrue.getLanes());
  ifTrue = kb.splat(ifTrue, lanes);
  return kb.make<arith::SelectOp>(condition, ifTrue, kb.splat(ifFalse, lanes));
}

Ptr moe::select(Val condition, Ptr ifTrue, Ptr ifFalse) {
  return {select(condition, ifTrue.address, ifFalse.address), ifTrue.element};
}

Val moe::fma(Val a, Val b, Val addend) {
  KernelBuilder &kb = unify(a, b);
  return kb.make<math::FmaOp>(Value(a), Value(b), Value(addend));
}

int64_t moe::sizeOf(Type element) {
  return element.isIntOrFloat()
             ? int64_t(llvm::divideCeil(element.getIntOrFloatBitWidth(), 8))
             : 8;
}

Ptr Ptr::operator+(Val elements) const {
  if (elements.getConstant() == 0)
    return *this;
  KernelBuilder &kb = address.getBuilder();
  Value offset = elements.isLiteral() ? kb.i64(elements) : elements;
  return {kb.wrap(LLVM::GEPOp::create(kb, address.getType(), element, address,
                                      ValueRange(offset))
                      .getResult()),
          element};
}

Ptr Ptr::plusBytes(Val bytes) const {
  return (as(address.getBuilder().getI8Type()) + bytes).as(element);
}

Val Ptr::load(int lanes, int64_t alignment) const {
  KernelBuilder &kb = address.getBuilder();
  if (element.isInteger(1))
    return differ(as(kb.getI8Type()).load(lanes, alignment), 0);
  return kb.wrap(LLVM::LoadOp::create(kb, kb.withLanes(element, lanes), address,
                                      std::max(alignment, sizeOf(element)))
                     .getResult());
}

Val Ptr::loadStrided(int count, int64_t stride) const {
  KernelBuilder &kb = address.getBuilder();
  if (stride == 1 || count == 1)
    return load(count);
  if (stride == 2) {
    // The loads overlap by one element, so that the second ends on the last.
    Val front = load(count), back = (*this + (count - 1)).load(count);
    return kb.shuffle(front, back, count,
                      [&](int i) { return 2 * i + (2 * i >= count); });
  }
  Vals scalars;
  for (int i = 0; i < count; ++i)
    scalars.push_back((*this + i * stride).load());
  return kb.fromLanes(scalars);
}

void Ptr::store(Val value, int64_t alignment) const {
  KernelBuilder &kb = address.getBuilder();
  value = kb.convert(value, element);
  if (element.isInteger(1))
    value = kb.convert(value, kb.getI8Type());
  LLVM::StoreOp::create(kb, value, address,
                        std::max(alignment, sizeOf(element)));
}
