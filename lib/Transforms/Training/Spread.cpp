// The adjoint of a combine whose slots are the caller's. They have no known
// inverse and may repeat, so the routes are sorted by slot, a digit at a time.

#include "Rules.h"

using namespace mlir;
using namespace moe;
using Values = GenericBuilder::Values;

static constexpr int slotBits = 31, digitBits = 11;

namespace {
class Spreader {
public:
  Spreader(GenericBuilder &b, Value slots)
      : b(b), slots(slots), k(cast<ShapedType>(slots.getType()).getDimSize(1)) {
  }

  void sortRoutes();
  Value findRuns(Value rows);
  Value sumRuns(Value runs, Value x, Value weights, Value rows);

private:
  Values locate(Value route) {
    Value choices = b.i32(k), token = b.divide(route, choices);
    return {token, arith::RemSIOp::create(b, route, choices)};
  }
  Value getSlot(Value route, int32_t ifEmpty) {
    Value otherwise = b.i32(ifEmpty);
    return b.when(
        b.isPresent(route), [&] { return b.at(slots, locate(route)); },
        otherwise);
  }
  Value getDigit(Value slot, int shift) {
    Value high = arith::ShRSIOp::create(b, slot, b.i32(shift));
    Value digit = b.both(high, b.i32((1 << digitBits) - 1));
    return b.select(b.isPresent(slot), digit, slot);
  }

  GenericBuilder &b;
  Value slots;
  int64_t k;
  /// [T·k]: each route's t·k + j in the order of their slots, and then -1.
  Value order;
};
} // namespace

void Spreader::sortRoutes() {
  Type i32 = b.getI32Type();
  auto sort = [&](Value digits) {
    return RouteOp::create(b, digits, 1 << digitBits).getSources();
  };
  order = sort(b.map(b.sizes(slots), i32, {slots},
                     [&](ValueRange in) { return getDigit(in[0], 0); }));
  for (int shift = digitBits; shift < slotBits; shift += digitBits) {
    Value places = sort(b.map(
        {b.size(order, 0), b.getIndexAttr(1)}, i32, {order},
        [&](ValueRange in) { return getDigit(getSlot(in[0], -1), shift); }));
    order = b.map(b.sizes(order), i32, {places}, [&](ValueRange in) {
      return b.when(
          b.isPresent(in[0]), [&] { return b.at(order, in[0]); }, in[0]);
    });
  }
}

/// [R, 2]: where each row's routes begin and end in `order`, by bisection.
Value Spreader::findRuns(Value rows) {
  auto countEarlier = [&](ValueRange) {
    Value row = b.toI32(b.position(0));
    Value target = b.add(row, b.toI32(b.position(1)));
    Value routes = b.toI32(b.createOrFold<tensor::DimOp>(order, 0));
    Values start{b.i32(0), routes};
    return b.loop(b.index(slotBits), start, [&](Value, ValueRange range) {
      auto halve = [&]() -> Values {
        Value length = b.subtract(range[1], range[0]);
        Value middle = b.add(range[0], b.divide(length, b.i32(2)));
        Value isEarlier =
            b.less(getSlot(b.at(order, middle), INT32_MAX), target);
        Value next = b.add(middle, b.i32(1));
        return {b.select(isEarlier, next, range[0]),
                b.select(isEarlier, range[1], middle)};
      };
      return b.whenAll(b.less(range[0], range[1]), halve, range);
    })[0];
  };
  return b.map({b.size(rows, 0), b.getIndexAttr(2)}, b.getI32Type(), {},
               countEarlier);
}

Value Spreader::sumRuns(Value runs, Value x, Value weights, Value rows) {
  Type element = getElementTypeOrSelf(rows);
  return b.map(b.sizes(rows), element, {}, [&](ValueRange) {
    Value row = b.position(0), column = b.position(1);
    Value first = b.toIndex(b.at(runs, {row, b.index(0)}));
    Value count = b.subtract(b.toIndex(b.at(runs, {row, b.index(1)})), first);
    auto addRoute = [&](Value i, ValueRange sum) -> Values {
      Values route = locate(b.at(order, b.add(first, i)));
      Value term = b.toF32(b.at(x, {route[0], column}));
      if (weights)
        term = b.multiply(term, b.toF32(b.at(weights, route)));
      return {b.add(sum[0], term)};
    };
    return b.convert(b.loop(count, b.f32(0), addRoute)[0], element);
  });
}

Value moe::spreadToRows(GenericBuilder &b, Value x, Value slots, Value weights,
                        Value rows) {
  if (auto route = slots.getDefiningOp<RouteOp>())
    return GatherOp::create(b, x, route.getSources(), weights,
                            route.getSlots().getType().getDimSize(1));
  Spreader spreader(b, slots);
  spreader.sortRoutes();
  return spreader.sumRuns(spreader.findRuns(rows), x, weights, rows);
}
