// The reference: lowers a layer to upstream ops in the plainest way.

#include "Decompose.h"
#include "Expansions.h"

#include "moe/Transforms/Passes.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cfloat>
#include <cmath>

namespace moe {
#define GEN_PASS_DEF_CONVERTTOLINALGPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;
using Values = GenericBuilder::Values;

static constexpr StringLiteral differentRows =
    "the operands of an op differ in their number of rows";

static Value getHeight(GenericBuilder &b, Value tensor) {
  return b.createOrFold<tensor::DimOp>(tensor, 0);
}

static Value insert(GenericBuilder &b, Value element, Value tensor,
                    ValueRange indices) {
  return tensor::InsertOp::create(b, element, tensor, indices);
}

static void assertEqual(GenericBuilder &b, Value lhs, Value rhs,
                        const Twine &message) {
  if (!isEqualConstantIntOrValue(lhs, rhs))
    cf::AssertOp::create(b, b.equal(lhs, rhs), message.str());
}

static void assertWithin(GenericBuilder &b, Value value, Value least,
                         Value most, StringRef message) {
  Value above =
      arith::CmpIOp::create(b, arith::CmpIPredicate::sge, value, least);
  Value below =
      arith::CmpIOp::create(b, arith::CmpIPredicate::sle, value, most);
  cf::AssertOp::create(b, b.both(above, below), message);
}

/// Upstream leaves it undefined what happens if dynamic sizes disagree.
static void assertSizesAgree(GenericBuilder &b, linalg::LinalgOp op) {
  if (!op.hasDynamicShape())
    return;
  llvm::SmallDenseMap<AffineExpr, Value> extents;
  for (OpOperand &operand : op->getOpOperands()) {
    AffineMap map = op.getMatchingIndexingMap(&operand);
    for (auto [dimension, loop] : llvm::enumerate(map.getResults())) {
      if (!isa<AffineDimExpr>(loop))
        continue;
      Value size =
          linalg::createOrFoldDimOp(b, b.getLoc(), operand.get(), dimension);
      if (auto [first, isNew] = extents.try_emplace(loop, size); !isNew)
        assertEqual(b, first->second, size, differentRows);
    }
  }
}

static Values lower(GenericBuilder &b, CheckIndexOp op) {
  Value index = b.toIndex(op.getIndex());
  Value last = b.subtract(op.getBound(), b.index(1));
  assertWithin(b, index, b.index(-1), last,
               op.getKind() == IndexKind::Expert
                   ? "an expert id is outside [-1, experts)"
                   : "a slot is outside [-1, rows)");
  return {b.toI32(op.getIndex())};
}

/// Returns the key and column that rank next after the `previous` pair.
static Values findNextBest(GenericBuilder &b, Value keys, Value row,
                           ValueRange previous) {
  auto consider = [&](Value i, ValueRange best) -> Values {
    Value key = b.at(keys, {row, i}), column = b.toI32(i);
    Value ranksLater =
        b.select(b.equal(key, previous[0]), b.less(previous[1], column),
                 b.less(key, previous[0]));
    Value wins = b.both(ranksLater, b.less(best[0], key));
    return {b.select(wins, key, best[0]), b.select(wins, column, best[1])};
  };
  Value columns = b.createOrFold<tensor::DimOp>(keys, 1);
  return b.loop(columns, {b.f32(-INFINITY), b.i32(-1)}, consider);
}

static Values lower(GenericBuilder &b, TopKOp op) {
  Value keys = op.getKeys();
  Value empty = b.filled({b.size(keys, 0), b.getIndexAttr(op.getK())},
                         b.getI32IntegerAttr(-1));
  return b.loop(getHeight(b, keys), empty, [&](Value row, ValueRange ids) {
    auto choose = [&](Value choice, ValueRange state) -> Values {
      Values next = findNextBest(b, keys, row, state.drop_front());
      return {insert(b, next[1], state[0], {row, choice}), next[0], next[1]};
    };
    Values start{ids[0], b.f32(INFINITY), b.i32(-1)};
    return Values{b.loop(b.index(op.getK()), start, choose)[0]};
  });
}

/// Carries `initial` through `visit(token, choice, expert, carried)` for each
/// route that is not empty, in the order of the experts' queues.
static Values
forEachRoute(GenericBuilder &b, RouteOp op, Value routes, ValueRange initial,
             function_ref<Values(Value, Value, Value, ValueRange)> visit) {
  Value inner =
      b.createOrFold<tensor::DimOp>(op.getIds(), op.getByChoice() ? 0 : 1);
  return b.loop(routes, initial, [&](Value route, ValueRange carried) {
    Value token = b.divide(route, inner);
    Value choice = arith::RemSIOp::create(b, route, inner);
    if (op.getByChoice())
      std::swap(token, choice);
    Value id = b.at(op.getIds(), {token, choice});
    return b.whenAll(
        b.isPresent(id),
        [&] { return visit(token, choice, b.toIndex(id), carried); }, carried);
  });
}

/// A counting sort.
static Values lower(GenericBuilder &b, RouteOp op) {
  OpFoldResult experts = b.getIndexAttr(op.getExperts());
  Value k = b.index(op.getIds().getType().getDimSize(1));
  Value routes = b.createOrFold<arith::MulIOp>(getHeight(b, op.getIds()), k);
  IntegerAttr zero = b.getI32IntegerAttr(0), none = b.getI32IntegerAttr(-1);
  auto increment = [&](Value counters, Value expert) {
    Value count = b.at(counters, expert);
    return insert(b, b.add(count, b.i32(1)), counters, expert);
  };

  Value counts =
      forEachRoute(b, op, routes, b.filled(experts, zero),
                   [&](Value, Value, Value expert, ValueRange counters) {
                     return Values{increment(counters[0], expert)};
                   })[0];

  Values noRows{b.filled(experts, zero), b.i32(0)};
  Value starts = b.loop(b.index(op.getExperts()), noRows,
                        [&](Value expert, ValueRange state) -> Values {
                          return {insert(b, state[1], state[0], expert),
                                  b.add(state[1], b.at(counts, expert))};
                        })[0];

  OpFoldResult rows = op.getSources().getType().hasStaticShape()
                          ? getAsOpFoldResult(routes)
                          : routes;
  Values placed = forEachRoute(
      b, op, routes,
      {starts, b.filled(b.sizes(op.getIds()), none), b.filled(rows, none)},
      [&](Value token, Value choice, Value expert, ValueRange state) -> Values {
        Value slot = b.at(state[0], expert);
        Value source = b.toI32(b.add(b.multiply(token, k), choice));
        return {increment(state[0], expert),
                insert(b, slot, state[1], {token, choice}),
                insert(b, source, state[2], b.toIndex(slot))};
      });
  return {counts, placed[1], placed[2]};
}

/// One expert's result for its `rows`. The innermost loop runs over the rows,
/// so each weight is read once and in order, and each sum has one order.
static Value multiplyGroup(GenericBuilder &b, ExpertMatmulOp op, Value expert,
                           Value rows) {
  RankedTensorType stacked = op.getWeights().getType();
  OpFoldResult zero = b.getIndexAttr(0), one = b.getIndexAttr(1);
  SmallVector<OpFoldResult> sizes = b.sizes(op.getWeights());
  sizes[0] = one;
  Value matrix = tensor::ExtractSliceOp::create(
      b, stacked.clone(stacked.getShape().drop_front()), op.getWeights(),
      {expert, zero, zero}, sizes, {one, one, one});

  OpFoldResult count = b.size(rows, 0), depth = b.size(rows, 1);
  OpFoldResult width = b.getIndexAttr(op.getType().getDimSize(1));
  Value transposed = b.map({depth, count}, b.getF32Type(), {{rows, {1, 0}}},
                           [&](ValueRange in) { return b.toF32(in[0]); });
  auto indexBy = [&](ArrayRef<unsigned> loops) {
    return AffineMap::getMultiDimMapWithTargets(3, loops, b.getContext());
  };
  ArrayAttr maps = b.getAffineMapArrayAttr(
      {indexBy({0, 1}), indexBy({getDepthAxis(op.getLayout(), 2), 2}),
       indexBy({getWidthAxis(op.getLayout(), 2), 2})});
  Value zeros = b.filled({width, count}, b.getF32FloatAttr(0));
  Value sums = linalg::ContractOp::create(b, zeros.getType(),
                                          {matrix, transposed}, zeros, maps)
                   .getResult(0);

  Type element = op.getType().getElementType();
  return b.map({count, width}, element, {{sums, {1, 0}}}, [&](ValueRange in) {
    Value sum = in[0];
    if (Value bias = op.getBias())
      sum = b.add(sum, b.toF32(b.at(bias, {expert, b.position(1)})));
    return b.convert(sum, element);
  });
}

namespace {
/// One expert's rows.
struct Group {
  Value slice(GenericBuilder &b, Value rows) const {
    OpFoldResult zero = b.getIndexAttr(0), one = b.getIndexAttr(1);
    return tensor::ExtractSliceOp::create(b, rows, {start, zero},
                                          {count, b.size(rows, 1)}, {one, one});
  }
  Value expert, start, count;
};
} // namespace

/// Carries a tensor through `update` for each group of `rows` that has any.
static Value forEachGroup(GenericBuilder &b, Value rows, Value counts,
                          Value initial,
                          function_ref<Value(const Group &, Value)> update) {
  auto runExpert = [&](Value expert, ValueRange state) -> Values {
    Group group{expert, state[1], b.toIndex(b.at(counts, expert))};
    Value left = b.subtract(getHeight(b, rows), group.start);
    assertWithin(b, group.count, b.index(0), left,
                 "a count is negative or passes the last row");
    return {b.when(
                b.less(b.index(0), group.count),
                [&] { return update(group, state[0]); }, state[0]),
            b.add(group.start, group.count)};
  };
  return b.loop(getHeight(b, counts), {initial, b.index(0)}, runExpert)[0];
}

/// Counts, for each row, the rows of its group that beat it.
static Values lower(GenericBuilder &b, KeepBestOp op) {
  auto readKey = [&](Value row) -> Value {
    return arith::MaxNumFOp::create(b, b.at(op.getKeys(), row),
                                    b.f32(-INFINITY));
  };
  auto countBetter = [&](const Group &group, Value row) {
    Value key = readKey(row);
    return b.loop(group.count, b.i32(0), [&](Value i, ValueRange count) {
      Value otherRow = b.add(group.start, i), other = readKey(otherRow);
      Value wins = b.select(b.equal(key, other), b.less(otherRow, row),
                            b.less(key, other));
      return Values{b.add(count[0], b.select(wins, b.i32(1), b.i32(0)))};
    })[0];
  };
  auto mark = [&](const Group &group, Value marks) {
    return b.loop(group.count, marks, [&](Value i, ValueRange marked) {
      Value row = b.add(group.start, i);
      Value fits = b.less(countBetter(group, row), b.at(op.getCapacity(), {}));
      Value flag = b.select(fits, b.i32(1), b.i32(0));
      return Values{insert(b, flag, marked[0], row)};
    })[0];
  };
  Value zeros = b.filled(b.sizes(op.getKeys()), b.getI32IntegerAttr(0));
  return {forEachGroup(b, op.getKeys(), op.getCounts(), zeros, mark)};
}

/// One pass of Sinkhorn's iteration, on v in f64.
static Value rescaleExperts(GenericBuilder &b, Value logits, Value v) {
  using Combiner = arith::AtomicRMWKind;
  Type f64 = b.getF64Type();
  auto number = [&](double x) { return b.constant(b.getF64FloatAttr(x)); };
  FloatAttr zero = b.getF64FloatAttr(0);
  SmallVector<OpFoldResult> sizes = b.sizes(logits);
  Value keys = b.map(sizes, f64, {logits, {v, {1}}}, [&](ValueRange in) {
    return b.add(b.convert(in[0], f64), math::LogOp::create(b, in[1]));
  });
  Value peaks =
      b.reduce(sizes[0], Combiner::maximumf, b.getF64FloatAttr(-INFINITY),
               {keys}, [](ValueRange in) { return in[0]; });
  // 0 in a row that is left out, where the difference is NaN or always -inf.
  Value terms = b.map(sizes, f64, {keys, peaks}, [&](ValueRange in) {
    Value term = math::ExpOp::create(b, b.subtract(in[0], in[1]));
    return b.select(b.less(number(0), term), term, number(0));
  });
  Value sums = b.reduce(sizes[0], Combiner::addf, zero, {terms},
                        [](ValueRange in) { return in[0]; });
  auto ifCounted = [&](Value sum, Value term) {
    return b.select(b.less(number(0), sum), term, number(0));
  };
  Value tokens = b.reduce({}, Combiner::addf, zero, {sums}, [&](ValueRange in) {
    return ifCounted(in[0], number(1));
  });
  Value shares = b.reduce(
      sizes[1], Combiner::addf, zero, {{terms, {1, 0}}, {sums, {1}}, tokens},
      [&](ValueRange in) {
        return ifCounted(in[1], b.divide(b.divide(in[0], in[1]), in[2]));
      });
  auto experts = double(cast<ShapedType>(v.getType()).getDimSize(0));
  return b.map(sizes[1], f64, {shares, v}, [&](ValueRange in) -> Value {
    Value load = b.add(b.divide(in[0], in[1]), number(SinkhornOp::epsilon));
    return arith::MaxNumFOp::create(b, b.divide(number(1 / experts), load),
                                    number(DBL_MIN));
  });
}

static Values lower(GenericBuilder &b, SinkhornOp op) {
  OpFoldResult experts = b.size(op.getLogits(), 1);
  double limit = double(op.getTolerance().convertToFloat()) *
                 double(op.getShifts().getType().getDimSize(0));
  Value mostChange = b.constant(b.getF64FloatAttr(limit));
  // The state is v, the passes made, and whether another is needed.
  auto makePass = [&](ValueRange state) -> Values {
    Value next = rescaleExperts(b, op.getLogits(), state[0]);
    Value change =
        b.reduce({}, arith::AtomicRMWKind::addf, b.getF64FloatAttr(0),
                 {next, state[0]}, [&](ValueRange in) -> Value {
                   return math::AbsFOp::create(b, b.subtract(in[0], in[1]));
                 });
    return {next, b.add(state[1], b.i32(1)),
            b.less(mostChange, b.at(change, {}))};
  };
  Values start{b.filled(experts, b.getF64FloatAttr(1)), b.i32(0),
               b.constant(b.getBoolAttr(true))};
  Values last = b.loop(
      b.index(int64_t(op.getMaxPasses())), start, [&](Value, ValueRange state) {
        return b.whenAll(state[2], [&] { return makePass(state); }, state);
      });
  Value shifts = b.map(experts, b.getF32Type(), {last[0]}, [&](ValueRange in) {
    return b.toF32(math::LogOp::create(b, in[0]));
  });
  return {shifts, insert(b, last[1], b.filled({}, b.getI32IntegerAttr(0)), {})};
}

static Values lower(GenericBuilder &b, ExpertMatmulOp op) {
  Value rows = op.getRows();
  OpFoldResult zero = b.getIndexAttr(0), one = b.getIndexAttr(1);
  OpFoldResult width = b.getIndexAttr(op.getType().getDimSize(1));
  auto multiply = [&](const Group &group, Value result) -> Value {
    Value product = multiplyGroup(b, op, group.expert, group.slice(b, rows));
    return tensor::InsertSliceOp::create(b, product, result,
                                         {group.start, zero},
                                         {group.count, width}, {one, one});
  };
  Value zeros = b.filled({b.size(rows, 0), width},
                         b.getZeroAttr(op.getType().getElementType()));
  return {forEachGroup(b, rows, op.getCounts(), zeros, multiply)};
}

static Value sumOuterProducts(GenericBuilder &b, Value lhs, Value rhs,
                              Type element) {
  auto indexBy = [&](ArrayRef<unsigned> loops) {
    return AffineMap::getMultiDimMapWithTargets(3, loops, b.getContext());
  };
  ArrayAttr maps = b.getAffineMapArrayAttr(
      {indexBy({1, 0}), indexBy({1, 2}), indexBy({0, 2})});
  SmallVector<OpFoldResult> sizes{b.size(lhs, 1), b.size(rhs, 1)};
  Value zeros = b.filled(sizes, b.getF32FloatAttr(0));
  Value sums =
      linalg::ContractOp::create(b, zeros.getType(), {lhs, rhs}, zeros, maps)
          .getResult(0);
  return b.map(sizes, element, {sums},
               [&](ValueRange in) { return b.convert(in[0], element); });
}

static Values lower(GenericBuilder &b, OuterProductOp op) {
  Value lhs = op.getLhs(), rhs = op.getRhs();
  assertEqual(b, getHeight(b, lhs), getHeight(b, rhs), differentRows);
  Type element = op.getType().getElementType();
  if (!op.getCounts())
    return {sumOuterProducts(b, lhs, rhs, element)};
  OpFoldResult zero = b.getIndexAttr(0), one = b.getIndexAttr(1);
  SmallVector<OpFoldResult> sizes = b.sizes(op);
  auto multiply = [&](const Group &group, Value result) -> Value {
    Value left = group.slice(b, lhs), right = group.slice(b, rhs);
    return tensor::InsertSliceOp::create(
        b, sumOuterProducts(b, left, right, element), result,
        {group.expert, zero, zero}, {one, sizes[1], sizes[2]}, {one, one, one});
  };
  Value zeros = b.filled(sizes, b.getZeroAttr(element));
  return {forEachGroup(b, lhs, op.getCounts(), zeros, multiply)};
}

static void assertOneWeightPerRoute(GenericBuilder &b, Value tokens,
                                    Value weights) {
  if (weights)
    assertEqual(
        b, tokens, getHeight(b, weights),
        "the routes and their weights differ in their number of tokens");
}

static Values lower(GenericBuilder &b, GatherOp op) {
  Value tokens = getHeight(b, op.getX());
  Value routes = b.createOrFold<arith::MulIOp>(tokens, b.index(op.getK()));
  assertEqual(b, routes, getHeight(b, op.getSources()),
              "'x' and its routes differ in their number of tokens");
  assertOneWeightPerRoute(b, tokens, op.getWeights());
  return {expand(b, op)};
}

static Values lower(GenericBuilder &b, CombineOp op) {
  assertOneWeightPerRoute(b, getHeight(b, op.getSlots()), op.getWeights());
  return {expand(b, op)};
}

static Values lower(GenericBuilder &b, RouteDotOp op) {
  return {expand(b, op)};
}
static Values lower(GenericBuilder &b, ZeroDeadRowsOp op) {
  return {expand(b, op)};
}
static Values lower(GenericBuilder &, DetachOp op) { return {op.getInput()}; }
static Values lower(GenericBuilder &, RoundedOp op) { return {op.getInput()}; }

static Values lower(GenericBuilder &b, JoinOp op) {
  assertEqual(b, getHeight(b, op.getFirst()), getHeight(b, op.getSecond()),
              differentRows);
  return {expand(b, op)};
}

static LogicalResult convert(Operation *op) {
  auto refuse = [](Operation *op) {
    return op->emitOpError(
        "is made by fusion, but the reference takes IR from before it");
  };
  if (auto outer = dyn_cast<OuterProductOp>(op);
      outer && (outer.getSources() || outer.getOnto()))
    return refuse(op);
  GenericBuilder b(op->getLoc(), op);
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case<CheckIndexOp, CombineOp, DetachOp, ExpertMatmulOp, GatherOp, JoinOp,
            KeepBestOp, OuterProductOp, RoundedOp, RouteDotOp, RouteOp,
            SinkhornOp, TopKOp, ZeroDeadRowsOp>([&](auto op) {
        op->replaceAllUsesWith(lower(b, op));
        op->erase();
        return success();
      })
      .Case([](ReceiveBoundOp op) {
        return op.emitOpError(
            "needs several ranks, but the reference runs on one");
      })
      .Case<AllReduceOp, AllToAllOp, FanOutOp>([](auto op) {
        return op.emitOpError("has ")
               << op.getRanks() << " ranks, but the reference runs on one";
      })
      .Default(refuse);
}

namespace {
struct ConvertToLinalg : moe::impl::ConvertToLinalgPassBase<ConvertToLinalg> {
  void runOnOperation() final {
    decompose(getOperation());
    getOperation().walk([](linalg::LinalgOp op) {
      GenericBuilder b(op.getLoc(), op);
      assertSizesAgree(b, op);
    });
    SmallVector<Operation *> ops;
    getOperation().walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (isa_and_present<MoEDialect>(op->getDialect()))
        ops.push_back(op);
    });
    for (Operation *op : ops)
      if (failed(convert(op)))
        return signalPassFailure();
  }
};
} // namespace
