// Functions, conversions, lanes and control flow of the generated program.

#include "KernelBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace moe;

KernelBuilder::KernelBuilder(ModuleOp module, Location loc, StringRef name,
                             ArrayRef<Type> parameters, int integerBits)
    : ImplicitLocOpBuilder(loc, module.getContext()), module(module),
      integerType(getIntegerType(integerBits)) {
  setInsertionPointToEnd(module.getBody());
  function = LLVM::LLVMFuncOp::create(
      *this, name,
      LLVM::LLVMFunctionType::get(getType<LLVM::LLVMVoidType>(), parameters));
  setInsertionPointToStart(function.addEntryBlock(*this));
}

Val KernelBuilder::parameter(unsigned number) {
  return wrap(Value(function.getArgument(number)));
}

Val KernelBuilder::addParameter(Type type) {
  return wrap(Value(function.front().addArgument(type, getLoc())));
}

void KernelBuilder::finish(std::optional<Val> result) {
  SmallVector<Value> results;
  if (result)
    results.push_back(materialize(*result));
  LLVM::ReturnOp::create(*this, results);
  function.setFunctionType(LLVM::LLVMFunctionType::get(
      result ? results[0].getType() : getType<LLVM::LLVMVoidType>(),
      llvm::to_vector(function.front().getArgumentTypes())));
}

void KernelBuilder::makeInternal() {
  function.setLinkage(LLVM::Linkage::Internal);
  function.setNoInline(true);
}

Type KernelBuilder::getPointerType(unsigned addressSpace) {
  return getType<LLVM::LLVMPointerType>(addressSpace);
}

Type KernelBuilder::withLanes(Type element, int lanes) {
  return lanes == 1 ? element : VectorType::get(lanes, element);
}

Vals KernelBuilder::wrap(ValueRange values) {
  return llvm::map_to_vector(values, [&](Value value) { return wrap(value); });
}

Value KernelBuilder::materialize(Val value) {
  return value.isLiteral() ? convert(value, integerType) : value;
}

SmallVector<Value> KernelBuilder::materialize(ArrayRef<Val> values) {
  return llvm::map_to_vector(values, [&](Val v) { return materialize(v); });
}

Val KernelBuilder::constant(TypedAttr value) {
  return wrap(arith::ConstantOp::create(*this, value).getResult());
}

Val KernelBuilder::constant(Type type, int64_t value) {
  Type element = getElementTypeOrSelf(type);
  TypedAttr scalar = isa<FloatType>(element)
                         ? TypedAttr(getFloatAttr(element, double(value)))
                         : getIntegerAttr(element, value);
  if (auto vector = dyn_cast<VectorType>(type))
    return constant(DenseElementsAttr::get(vector, scalar));
  return constant(scalar);
}

Val KernelBuilder::convert(Val value, Type element) {
  if (value.isLiteral())
    return constant(element, *value.getConstant());
  Type from = value.getElementType(), to = withLanes(element, value.getLanes());
  if (from == element)
    return value;
  if (from.isIndex() || element.isIndex())
    return make<arith::IndexCastOp>(to, Value(value));
  if (from.isInteger(1))
    return make<arith::ExtUIOp>(to, Value(value));
  bool widens = from.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth();
  if (isa<IntegerType>(from))
    return widens ? make<arith::ExtSIOp>(to, Value(value))
                  : make<arith::TruncIOp>(to, Value(value));
  if (widens)
    return make<arith::ExtFOp>(to, Value(value));
  return make<arith::TruncFOp>(to,
                               Value(sizeOf(from) == 2 ? f32(value) : value));
}

Val KernelBuilder::bitcast(Val value, Type element) {
  int64_t bytes = value.getLanes() * sizeOf(value.getElementType());
  return make<LLVM::BitcastOp>(withLanes(element, int(bytes / sizeOf(element))),
                               Value(value));
}

Val KernelBuilder::splat(Val value, int lanes) {
  if (value.getLanes() == lanes)
    return value;
  Value scalar = materialize(value);
  return make<vector::BroadcastOp>(withLanes(scalar.getType(), lanes), scalar);
}

Val KernelBuilder::sequence(Val first, int lanes) {
  first = wrap(materialize(first));
  if (lanes == 1)
    return first;
  Val steps = constant(getI32VectorAttr(llvm::to_vector(llvm::seq(lanes))));
  return first + convert(steps, first.getType());
}

Val KernelBuilder::lane(Val vector, int position) {
  if (vector.getLanes() == 1)
    return vector;
  return make<vector::ExtractOp>(Value(vector), int64_t(position));
}

Val KernelBuilder::fromLanes(ArrayRef<Val> scalars) {
  if (scalars.size() == 1)
    return scalars[0];
  return make<vector::FromElementsOp>(
      withLanes(scalars[0].getType(), int(scalars.size())),
      materialize(scalars));
}

Val KernelBuilder::shuffle(Val a, Val b, int lanes,
                           function_ref<int(int)> pick) {
  SmallVector<int64_t> mask;
  for (int i = 0; i < lanes; ++i)
    mask.push_back(pick(i));
  if (lanes > 1 && a.getLanes() > 1)
    return make<vector::ShuffleOp>(Value(a), Value(b), mask);
  return fromLanes(llvm::map_to_vector(mask, [&](int64_t i) {
    return i < a.getLanes() ? lane(a, int(i)) : lane(b, int(i) - a.getLanes());
  }));
}

Val KernelBuilder::slice(Val vector, int first, int lanes) {
  return shuffle(vector, vector, lanes, [&](int i) { return first + i; });
}

Val KernelBuilder::padWithZeros(Val value, int lanes) {
  return shuffle(value, constant(value.getType(), 0), lanes,
                 [&](int i) { return std::min(i, value.getLanes()); });
}

Val KernelBuilder::reduceLanes(Val value, function_ref<Val(Val, Val)> combine) {
  int lanes = value.getLanes();
  if (lanes == 1)
    return value;
  int front = int(llvm::bit_ceil(unsigned(lanes)) / 2), back = lanes - front;
  Val a = slice(value, 0, front), b = slice(value, front, back);
  if (front == back)
    return reduceLanes(combine(a, b), combine);
  a = reduceLanes(a, combine);
  return combine(a, reduceLanes(b, combine));
}

Ptr KernelBuilder::allocate(Type element, int64_t count) {
  InsertionGuard guard(*this);
  setInsertionPointToStart(&function.front());
  return {make<LLVM::AllocaOp>(getPointerType(), element, i64(count), 64u),
          element};
}

Ptr KernelBuilder::variable(Val initial) {
  Ptr place = allocate(initial.getType(), 1);
  place.store(initial);
  return place;
}

Val KernelBuilder::toInteger(Ptr pointer) {
  return make<LLVM::PtrToIntOp>(getI64Type(), Value(pointer.address));
}

Ptr KernelBuilder::toPointer(Val integer, Type element, unsigned addressSpace) {
  return {make<LLVM::IntToPtrOp>(getPointerType(addressSpace), Value(integer),
                                 LLVM::DereferenceableAttr()),
          element};
}

void KernelBuilder::outline(StringRef name, ArrayRef<Val *> values,
                            function_ref<void(KernelBuilder &)> body) {
  SmallVector<Value> arguments = llvm::map_to_vector(
      values, [&](Val *value) { return materialize(*value); });
  auto callee = module.lookupSymbol<LLVM::LLVMFuncOp>(name);
  if (!callee) {
    KernelBuilder inner(module, getLoc(), name, {});
    for (auto [value, argument] : llvm::zip_equal(values, arguments))
      *value = inner.addParameter(argument.getType());
    body(inner);
    inner.finish();
    inner.makeInternal();
    callee = inner.getFunction();
    for (auto [value, argument] : llvm::zip_equal(values, arguments))
      *value = wrap(argument);
  }
  LLVM::CallOp::create(*this, callee, arguments);
}

Vals KernelBuilder::call(Val callee, TypeRange results,
                         ArrayRef<Val> arguments) {
  SmallVector<Value> operands = materialize(arguments);
  auto type = LLVM::LLVMFunctionType::get(
      results.empty() ? getType<LLVM::LLVMVoidType>() : results[0],
      llvm::to_vector(ValueRange(operands).getTypes()));
  operands.insert(operands.begin(), Value(callee));
  return wrap(LLVM::CallOp::create(*this, type, operands)->getResults());
}

Vals KernelBuilder::intrinsic(StringRef name, TypeRange results,
                              ArrayRef<Val> arguments) {
  return wrap(LLVM::CallIntrinsicOp::create(*this, results, getStringAttr(name),
                                            materialize(arguments),
                                            LLVM::FastmathFlagsAttr())
                  ->getResults());
}

Vals KernelBuilder::loop(Range range, ArrayRef<Val> initial,
                         function_ref<Vals(Val, Vals)> body) {
  Type type = integerType;
  for (Val bound : {range.begin, range.end, range.step})
    if (!bound.isLiteral() && sizeOf(bound.getType()) > sizeOf(type))
      type = getI64Type();
  // Named first, as C++ leaves the order of arguments open.
  Value begin = convert(range.begin, type), end = convert(range.end, type);
  Value step = convert(range.step, type);
  auto op = scf::ForOp::create(
      *this, begin, end, step, materialize(initial),
      [&](OpBuilder &, Location, Value index, ValueRange carried) {
        scf::YieldOp::create(*this,
                             materialize(body(wrap(index), wrap(carried))));
      });
  return wrap(op.getResults());
}

void KernelBuilder::forEach(Range range, function_ref<void(Val)> body) {
  loop(range, {}, [&](Val index, const Vals &) {
    body(index);
    return Vals();
  });
}

Vals KernelBuilder::loopWhile(ArrayRef<Val> initial,
                              function_ref<Val(Vals)> condition,
                              function_ref<Vals(Vals)> body) {
  SmallVector<Value> values = materialize(initial);
  auto op = scf::WhileOp::create(
      *this, ValueRange(values).getTypes(), values,
      [&](OpBuilder &, Location, ValueRange carried) {
        scf::ConditionOp::create(*this, condition(wrap(carried)), carried);
      },
      [&](OpBuilder &, Location, ValueRange carried) {
        scf::YieldOp::create(*this, materialize(body(wrap(carried))));
      });
  return wrap(op.getResults());
}

Vals KernelBuilder::choose(Val condition, function_ref<Vals()> then,
                           function_ref<Vals()> otherwise) {
  if (std::optional<int64_t> known = condition.getConstant())
    return *known ? then() : otherwise();
  auto branch = [&](function_ref<Vals()> body) {
    return [this, body](OpBuilder &, Location) {
      scf::YieldOp::create(*this, materialize(body()));
    };
  };
  return wrap(scf::IfOp::create(*this, Value(condition), branch(then),
                                branch(otherwise))
                  .getResults());
}

void KernelBuilder::when(Val condition, function_ref<void()> then,
                         function_ref<void()> otherwise) {
  auto branch = [](function_ref<void()> body) {
    return [body] {
      if (body)
        body();
      return Vals();
    };
  };
  choose(condition, branch(then), branch(otherwise));
}

void KernelBuilder::specialize(Val value, int first, int last,
                               function_ref<void(int)> body) {
  if (first == last)
    return body(first);
  int middle = (first + last) / 2;
  when(
      value <= middle, [&] { specialize(value, first, middle, body); },
      [&] { specialize(value, middle + 1, last, body); });
}
