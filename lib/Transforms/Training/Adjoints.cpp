// The reverse sweep, and the sums of its terms.

#include "../Matchers.h"
#include "Rules.h"
#include "moe/Transforms/Operands.h"

using namespace mlir;
using namespace moe;

#include "moe/Transforms/Differentiable.cpp.inc"

void moe::registerDifferentiationRules(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, MoEDialect *,
                            arith::ArithDialect *, linalg::LinalgDialect *,
                            math::MathDialect *, scf::SCFDialect *,
                            tensor::TensorDialect *) {
    attachScalarRules(*context);
    attachGenericRule(*context);
    attachViewRules(*context);
    attachMoERules(*context);
  });
}

Value moe::convertTensor(GenericBuilder &b, Value tensor, Type element) {
  if (std::optional<Copy> copy = matchCopy(tensor);
      copy && copy->isExact && !copy->transposed)
    tensor = copy->source;
  if (getElementTypeOrSelf(tensor) == element)
    return tensor;
  // Before the join, a conversion can be part of an epilogue.
  if (auto join = tensor.getDefiningOp<JoinOp>(); join && !element.isF64()) {
    Value first = convertTensor(b, join.getFirst(), element);
    Value second = convertTensor(b, join.getSecond(), element);
    return JoinOp::create(b, first, second, join.getInterleaved());
  }
  return b.convertAll(tensor, element);
}

Value moe::buildOnes(GenericBuilder &b, Value like, int64_t width,
                     Type element) {
  return b.filled({b.size(like, 0), b.getIndexAttr(width)},
                  b.getOneAttr(element));
}

bool Adjoints::isActive(Value value) const {
  return active.contains(value) || (outer && outer->isActive(value));
}

void Adjoints::follow(ArrayRef<Operation *> ops) {
  auto isFloat = [](Value value) {
    return isa<FloatType>(getElementTypeOrSelf(value));
  };
  for (Operation *op : ops) {
    SetVector<Value> inputs = getInputs(op);
    inputs.remove_if([&](Value input) { return !isActive(input); });
    if (inputs.empty() || isa<DetachOp>(op))
      continue;
    // A float's bits are followed too, or it would silently get no gradient.
    bool keepsBits =
        !llvm::all_of(inputs, isFloat) || op->walk([](arith::BitcastOp) {
                                              return WalkResult::interrupt();
                                            }).wasInterrupted();
    for (Value result : op->getResults())
      if (isFloat(result) ||
          (keepsBits && !getElementTypeOrSelf(result).isInteger(1)))
        activate(result);
  }
}

void Adjoints::add(Value value, function_ref<Value()> term) {
  if (!value || !isActive(value))
    return;
  if (Value built = term())
    terms[value].whole.push_back(built);
}

void Adjoints::addSlice(tensor::ExtractSliceOp slice, Value term) {
  terms[slice.getSource()].slices.push_back({slice, term});
}

static Value addPair(GenericBuilder &b, Value lhs, Value rhs, Type wide) {
  if (!isa<TensorType>(lhs.getType()))
    return b.add(lhs, rhs);
  return b.map(b.sizes(lhs), wide, {lhs, rhs}, [&](ValueRange in) {
    Value first = b.convert(in[0], wide);
    return b.add(first, b.convert(in[1], wide));
  });
}

Value Adjoints::get(OpBuilder &builder, Value value, Type element) {
  auto found = terms.find(value);
  if (found == terms.end())
    return nullptr;
  GenericBuilder b(value.getLoc(), builder);
  SmallVector<Value> &sums = found->second.whole;
  sums.append(assembleSlices(b, std::exchange(found->second.slices, {})));
  // Neighbours are added first, since two products can make one sum.
  Type own = getElementTypeOrSelf(value);
  while (sums.size() > 1) {
    SmallVector<Value> pairs;
    for (size_t i = 0; i < sums.size(); i += 2)
      pairs.push_back(i + 1 == sums.size()
                          ? sums[i]
                          : addPair(b, sums[i], sums[i + 1], getWideType(own)));
    sums = pairs;
  }
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!type)
    return sums.front();
  type = type.clone(element ? element : own);
  return b.createOrFold<tensor::CastOp>(
      type, convertTensor(b, sums.front(), type.getElementType()));
}

LogicalResult Adjoints::propagate(OpBuilder &builder,
                                  ArrayRef<Operation *> ops) {
  for (Operation *op : llvm::reverse(ops)) {
    if (llvm::none_of(op->getResults(),
                      [&](Value result) { return terms.contains(result); }))
      continue;
    auto rule = dyn_cast<DifferentiableOpInterface>(op);
    if (!rule)
      return op->emitOpError(
          "has no rule of differentiation, but a gradient passes through it");
    if (failed(rule.differentiate(builder, *this)))
      return failure();
  }
  return success();
}
