// The ops that can be written as `linalg.generic`.

#include "Expansions.h"
#include "Generics.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace moe;

Value moe::expand(OpBuilder &builder, GatherOp op) {
  GenericBuilder b(op.getLoc(), builder);
  Type element = op.getType().getElementType();
  auto copyElement = [&](Value source, Value column) {
    Value k = b.i32(op.getK());
    Value token = b.divide(source, k);
    Value value = b.at(op.getX(), {token, column});
    if (!op.getWeights())
      return value;
    Value choice = arith::RemSIOp::create(b, source, k);
    Value weight = b.toF32(b.at(op.getWeights(), {token, choice}));
    return b.convert(b.multiply(weight, b.toF32(value)), element);
  };
  return b.map({b.size(op.getSources(), 0), b.size(op.getX(), 1)}, element,
               {op.getSources()}, [&](ValueRange in) {
                 Value column = b.position(1);
                 Value zero = b.constant(b.getZeroAttr(element));
                 return b.when(
                     b.isPresent(in[0]),
                     [&] { return copyElement(in[0], column); }, zero);
               });
}

Value moe::expand(OpBuilder &builder, CombineOp op) {
  GenericBuilder b(op.getLoc(), builder);
  Type element = op.getType().getElementType();
  auto addRoute = [&](Value token, Value choice, Value column, Value sum) {
    Value slot = b.at(op.getSlots(), {token, choice});
    auto addRow = [&]() -> Value {
      Value value = b.toF32(b.at(op.getRows(), {slot, column}));
      if (!op.getWeights())
        return b.add(sum, value);
      Value weight = b.toF32(b.at(op.getWeights(), {token, choice}));
      return math::FmaOp::create(b, weight, value, sum);
    };
    return b.when(b.isPresent(slot), addRow, sum);
  };
  auto sumRoutes = [&](ValueRange) {
    Value token = b.position(0), column = b.position(1);
    Value k = b.index(op.getSlots().getType().getDimSize(1));
    Value total = b.loop(k, b.f32(0), [&](Value choice, ValueRange sum) {
      return GenericBuilder::Values{addRoute(token, choice, column, sum[0])};
    })[0];
    return b.convert(total, element);
  };
  return b.map({b.size(op.getSlots(), 0), b.size(op.getRows(), 1)}, element, {},
               sumRoutes);
}

Value moe::expand(OpBuilder &builder, RouteDotOp op) {
  GenericBuilder b(op.getLoc(), builder);
  auto multiply = [&](ValueRange in) {
    Value slot = in[0], column = b.position(2), zero = b.f32(0);
    auto product = [&] {
      Value element = b.toF32(b.at(op.getRows(), {slot, column}));
      return b.multiply(b.toF32(in[1]), element);
    };
    return b.when(b.isPresent(slot), product, zero);
  };
  return b.reduce(b.sizes(op.getSlots()), arith::AtomicRMWKind::addf,
                  b.getF32FloatAttr(0), {op.getSlots(), {op.getX(), {0, 2}}},
                  multiply);
}

/// Picks along a third axis, so that the long one stays a plain loop.
Value moe::expand(OpBuilder &builder, JoinOp op) {
  GenericBuilder b(op.getLoc(), builder);
  unsigned part = op.getInterleaved() ? 2 : 1, column = 3 - part;
  SmallVector<OpFoldResult> sizes = b.sizes(op.getFirst());
  sizes.insert(sizes.begin() + part, b.getIndexAttr(2));
  Value stacked =
      b.map(sizes, op.getType().getElementType(),
            {{op.getFirst(), {0, column}}, {op.getSecond(), {0, column}}},
            [&](ValueRange in) {
              Value isSecond = b.toI32(b.position(part));
              return b.select(b.equal(isSecond, b.i32(0)), in[0], in[1]);
            });
  return tensor::CollapseShapeOp::create(
      b, op.getType(), stacked, ArrayRef<ReassociationIndices>{{0}, {1, 2}});
}

/// As in the stage, a count that does not fit is an empty group.
static Value countLiveRows(GenericBuilder &b, ZeroDeadRowsOp op) {
  return b.map({}, b.getI32Type(), {}, [&](ValueRange) {
    Value rows = b.toI32(b.createOrFold<tensor::DimOp>(op.getRows(), 0));
    Value none = b.i32(0);
    Value experts = b.index(op.getCounts().getType().getDimSize(0));
    return b.loop(experts, none, [&](Value expert, ValueRange live) {
      Value count = b.at(op.getCounts(), expert);
      Value overruns = b.less(b.subtract(rows, live[0]), count);
      count = b.select(b.less(count, none), none, count);
      return GenericBuilder::Values{
          b.add(live[0], b.select(overruns, none, count))};
    })[0];
  });
}

Value moe::expand(OpBuilder &builder, ZeroDeadRowsOp op) {
  GenericBuilder b(op.getLoc(), builder);
  Value live = countLiveRows(b, op);
  Type element = op.getType().getElementType();
  return b.map(
      b.sizes(op.getRows()), element, {op.getRows(), live}, [&](ValueRange in) {
        Value isLive = b.less(b.toI32(b.position(0)), in[1]);
        return b.select(isLive, in[0], b.constant(b.getZeroAttr(element)));
      });
}
