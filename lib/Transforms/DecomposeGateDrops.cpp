// A gate's capacity: which routes a full expert keeps.

#include "DecomposeGate.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace moe;

/// An i32. Its roundings are those of the systems that define the formula.
Value GateExpander::capacity() {
  if (op.getCapacity())
    return b.i32(int32_t(*op.getCapacity()));
  FloatAttr factor = op.getEvaluation() && op.getEvalCapacityFactor()
                         ? op.getEvalCapacityFactorAttr()
                         : op.getCapacityFactorAttr();
  // Bounded, so that no tokens give 0 and not NaN.
  double perToken = std::min(double(op.getTopK()) * factor.getValueAsDouble(),
                             double(std::numeric_limits<float>::max()));
  Value share =
      b.divide(arith::SIToFPOp::create(b, b.getF64Type(), countTokens()),
               b.constant(b.getF64FloatAttr(double(op.getNumExperts()))));
  Value slots = math::CeilOp::create(
      b, b.multiply(b.toF32(share), b.f32(float(perToken))));
  Value fits = b.less(slots, b.f32(0x1p31f));
  Value whole = arith::FPToSIOp::create(b, b.getI32Type(),
                                        b.select(fits, slots, b.f32(0)));
  return arith::MaxSIOp::create(
      b, b.select(fits, whole, b.i32(INT32_MAX)),
      b.i32(int32_t(op.getMinCapacity().value_or(0))));
}

Value GateExpander::keepEarliest(Value ids, bool byChoice) {
  auto queues = RouteOp::create(b, ids, op.getNumExperts(), byChoice);
  Value starts = b.reduce(perExpert[1], Combiner::addi, b.getI32IntegerAttr(0),
                          {{queues.getCounts(), {1}}}, [&](ValueRange in) {
                            Value other = b.toI32(b.position(1));
                            Value isEarlier =
                                b.less(other, b.toI32(b.position(0)));
                            return b.select(isEarlier, in[0], b.i32(0));
                          });
  return b.map(perRoute, b.getI32Type(), {ids, queues.getSlots()},
               [&](ValueRange in) {
                 Value place = b.subtract(in[1], b.at(starts, clamp(in[0])));
                 Value fits = b.less(place, capacity());
                 return b.select(fits, in[0], b.i32(-1));
               });
}

/// [T, k]. A faulty token comes first by score, so that its NaN is seen.
Value GateExpander::priorities(Value ids) {
  if (op.getDrop() == Drop::Probability)
    return b.map(perRoute, f32, {chosenLogScores(ids), peaks},
                 [&](ValueRange in) {
                   return b.select(isSound(in[1]), in[0], b.f32(INFINITY));
                 });
  return b.map(perRoute, f32, {ids}, [&](ValueRange in) {
    Value token = b.position(0), expert = clamp(in[0]);
    if (Value keys = op.getDropKeys())
      return b.toF32(b.at(keys, {token, expert}));
    return emitUniform(b, op.getSeed(), GateOp::DropStream, token, expert);
  });
}

Value GateExpander::keepBest(Value ids) {
  Value keys = detach(priorities(ids));
  auto queues = RouteOp::create(b, ids, op.getNumExperts());
  // In rows of k, since a GPU gives each row a warp.
  Value sorted = b.map(perRoute, f32, {}, [&](ValueRange) {
    Value k = b.index(int64_t(op.getTopK()));
    Value row = b.add(b.multiply(b.position(0), k), b.position(1));
    Value source = b.toIndex(clamp(b.at(queues.getSources(), row)));
    Value token = b.divide(source, k);
    return b.at(keys, {token, b.subtract(source, b.multiply(token, k))});
  });
  sorted = tensor::CollapseShapeOp::create(
      b, sorted, ArrayRef<ReassociationIndices>{{0, 1}});
  Value most =
      b.map({}, b.getI32Type(), {}, [&](ValueRange) { return capacity(); });
  Value kept = KeepBestOp::create(b, sorted, queues.getCounts(), most);
  return b.map(perRoute, b.getI32Type(), {ids, queues.getSlots()},
               [&](ValueRange in) {
                 Value isKept = b.less(b.i32(0), b.at(kept, clamp(in[1])));
                 return b.select(isKept, in[0], b.i32(-1));
               });
}

/// `ids`, without the routes that find their expert full.
Value GateExpander::dropOverflow(Value ids) {
  Drop rule = op.getDrop();
  if (rule == Drop::Random && op.getEvaluation() && !op.getDropKeys())
    rule = Drop::ChoiceThenPosition;
  if (rule == Drop::Probability || rule == Drop::Random)
    return keepBest(ids);
  return keepEarliest(ids, /*byChoice=*/rule == Drop::ChoiceThenPosition);
}
