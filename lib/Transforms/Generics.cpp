// A vocabulary for building `linalg.generic` ops.

#include "Generics.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace moe;

GenericInput::GenericInput(Value tensor)
    : tensor(tensor), loops(llvm::to_vector(llvm::seq<unsigned>(
                          cast<ShapedType>(tensor.getType()).getRank()))) {}

Value GenericBuilder::generic(Value init, unsigned reductions, Inputs inputs,
                              Body body) {
  GenericInput output(init);
  SmallVector<utils::IteratorType> iterators(output.loops.size(),
                                             utils::IteratorType::parallel);
  iterators.append(reductions, utils::IteratorType::reduction);
  auto getMap = [&](const GenericInput &operand) {
    return AffineMap::getMultiDimMapWithTargets(iterators.size(), operand.loops,
                                                getContext());
  };
  SmallVector<AffineMap> maps = llvm::map_to_vector(inputs, getMap);
  maps.push_back(getMap(output));
  Values tensors = llvm::map_to_vector(
      inputs, [](const GenericInput &input) { return input.tensor; });
  auto emitBody = [&](OpBuilder &, Location, ValueRange elements) {
    linalg::YieldOp::create(*this, body(elements));
  };
  return linalg::GenericOp::create(*this, init.getType(), tensors, init, maps,
                                   iterators, emitBody)
      .getResult(0);
}

Value GenericBuilder::map(Sizes sizes, Type element, Inputs inputs, Body body) {
  return generic(
      tensor::EmptyOp::create(*this, sizes, element), 0, inputs,
      [&](ValueRange elements) { return body(elements.drop_back()); });
}

Value GenericBuilder::reduce(Sizes sizes, arith::AtomicRMWKind combiner,
                             TypedAttr initial, Inputs inputs, Body body) {
  return generic(filled(sizes, initial), 1, inputs, [&](ValueRange elements) {
    return arith::getReductionOp(combiner, *this, getLoc(), elements.back(),
                                 body(elements.drop_back()));
  });
}

Value GenericBuilder::filled(Sizes sizes, TypedAttr element) {
  Value empty = tensor::EmptyOp::create(*this, sizes, element.getType());
  return linalg::FillOp::create(*this, constant(element), empty).getResult(0);
}

OpFoldResult GenericBuilder::size(Value tensor, unsigned dimension) {
  return tensor::getMixedSize(*this, getLoc(), tensor, dimension);
}

SmallVector<OpFoldResult> GenericBuilder::sizes(Value tensor) {
  return tensor::getMixedSizes(*this, getLoc(), tensor);
}

Value GenericBuilder::constant(TypedAttr value) {
  return arith::ConstantOp::create(*this, value);
}

Value GenericBuilder::position(unsigned loop) {
  return linalg::IndexOp::create(*this, loop);
}

Value GenericBuilder::convert(Value value, Type type) {
  if (isa<FloatType>(type))
    return convertScalarToDtype(*this, getLoc(), value, type,
                                /*isUnsignedCast=*/false);
  return getValueOrCreateCastToIndexLike(*this, getLoc(), type, value);
}

Value GenericBuilder::convertAll(Value tensor, Type element) {
  return map(sizes(tensor), element, {tensor}, [&](ValueRange in) {
    // No op converts between the two 16-bit floats.
    bool isNarrow = isa<BFloat16Type, Float16Type>(in[0].getType());
    return convert(isNarrow ? toF32(in[0]) : in[0], element);
  });
}

Value GenericBuilder::at(Value tensor, ValueRange indices) {
  return tensor::ExtractOp::create(
      *this, tensor,
      llvm::map_to_vector(indices, [&](Value i) { return toIndex(i); }));
}

template <typename FloatOp, typename IntegerOp>
static Value createBinary(GenericBuilder &b, Value lhs, Value rhs) {
  if (isa<FloatType>(lhs.getType()))
    return FloatOp::create(b, lhs, rhs);
  return IntegerOp::create(b, lhs, rhs);
}

Value GenericBuilder::add(Value lhs, Value rhs) {
  return createBinary<arith::AddFOp, arith::AddIOp>(*this, lhs, rhs);
}

Value GenericBuilder::subtract(Value lhs, Value rhs) {
  return createBinary<arith::SubFOp, arith::SubIOp>(*this, lhs, rhs);
}

Value GenericBuilder::multiply(Value lhs, Value rhs) {
  return createBinary<arith::MulFOp, arith::MulIOp>(*this, lhs, rhs);
}

Value GenericBuilder::divide(Value lhs, Value rhs) {
  return createBinary<arith::DivFOp, arith::DivSIOp>(*this, lhs, rhs);
}

Value GenericBuilder::equal(Value lhs, Value rhs) {
  if (isa<FloatType>(lhs.getType()))
    return arith::CmpFOp::create(*this, arith::CmpFPredicate::OEQ, lhs, rhs);
  return arith::CmpIOp::create(*this, arith::CmpIPredicate::eq, lhs, rhs);
}

Value GenericBuilder::less(Value lhs, Value rhs) {
  if (isa<FloatType>(lhs.getType()))
    return arith::CmpFOp::create(*this, arith::CmpFPredicate::OLT, lhs, rhs);
  return arith::CmpIOp::create(*this, arith::CmpIPredicate::slt, lhs, rhs);
}

Value GenericBuilder::isNonzero(Value integer) {
  Value zero = constant(getZeroAttr(integer.getType()));
  return arith::CmpIOp::create(*this, arith::CmpIPredicate::ne, integer, zero);
}

Value GenericBuilder::both(Value lhs, Value rhs) {
  return arith::AndIOp::create(*this, lhs, rhs);
}

Value GenericBuilder::select(Value condition, Value ifTrue, Value ifFalse) {
  return arith::SelectOp::create(*this, condition, ifTrue, ifFalse);
}

Value GenericBuilder::when(Value condition, function_ref<Value()> then,
                           Value otherwise) {
  return whenAll(condition, [&] { return Values{then()}; }, otherwise)[0];
}

GenericBuilder::Values GenericBuilder::whenAll(Value condition,
                                               function_ref<Values()> then,
                                               ValueRange otherwise) {
  auto emitThen = [&](OpBuilder &, Location) {
    scf::YieldOp::create(*this, then());
  };
  auto emitElse = [&](OpBuilder &, Location) {
    scf::YieldOp::create(*this, otherwise);
  };
  return scf::IfOp::create(*this, condition, emitThen, emitElse).getResults();
}

GenericBuilder::Values
GenericBuilder::loop(Value count, ValueRange initial,
                     function_ref<Values(Value, ValueRange)> body) {
  auto emitBody = [&](OpBuilder &, Location, Value i, ValueRange carried) {
    scf::YieldOp::create(*this, body(i, carried));
  };
  Value zero = index(0), one = index(1);
  return scf::ForOp::create(*this, zero, count, one, initial, emitBody)
      .getResults();
}
