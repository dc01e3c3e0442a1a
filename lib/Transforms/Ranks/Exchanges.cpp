// Sends each token once to every rank that holds one of its experts, routes it
// again there, and brings back one row.

#include "Partition.h"

#include "../Decompose.h"
#include "moe/Transforms/Extent.h"

using namespace mlir;
using namespace moe;

/// Whether no token can name an expert twice.
static bool areDistinct(Value ids) {
  Value undropped = getIdsBeforeDrops(ids);
  if (!undropped)
    return ids.getDefiningOp<TopKOp>();
  return llvm::all_of(
             ids.getDefiningOp<linalg::GenericOp>().getIndexingMapsArray(),
             std::mem_fn(&AffineMap::isIdentity)) &&
         areDistinct(undropped);
}

namespace {
class Mover {
public:
  Mover(const Section &section, Destinations to)
      : section(section), to(to), route(section.route), ids(route.getIds()),
        function(route->getParentOfType<func::FuncOp>()),
        b(route.getLoc(), route), k(route.getIds().getType().getDimSize(1)),
        ranks(to.owners * to.slices),
        localExperts(int64_t(route.getExperts()) / to.owners),
        choices(std::min(k, to.owners) * to.slices),
        columns(areDistinct(ids) ? std::min(k, localExperts) : k) {}

  LogicalResult checkSizes();
  void move();

private:
  enum class Payload { Tokens, Weights };

  /// The owner of an expert, or the rank of a key. -1 stays.
  Value getOwner(Value id) {
    return b.select(b.isPresent(id), b.divide(id, b.i32(localExperts)), id);
  }
  Value remainder(Value value, int64_t divisor) {
    return arith::RemSIOp::create(b, value, b.i32(divisor));
  }
  Value mapPerChoice(GenericBuilder::Inputs inputs, GenericBuilder::Body body) {
    return b.map({b.size(ids, 0), b.getIndexAttr(choices)}, b.getI32Type(),
                 inputs, body);
  }

  Value buildKeys();
  void planRagged(Value keys);
  void planFixed(Value keys);
  Value buildLocalIds(Value keys);
  Value compact(Value perRoute);
  Value exchange(Value rows, bool back);
  Value send(Value tensor, Payload payload);
  void resizeRows();
  void limitTokens();

  const Section &section;
  Destinations to;
  RouteOp route;
  Value ids;
  func::FuncOp function;
  GenericBuilder b;
  int64_t k, ranks, localExperts;
  /// The most ranks that a token goes to, and its most routes on one of them.
  int64_t choices, columns;

  /// The sort by destination. A fixed-size exchange has none.
  RouteOp outward;
  /// For each sent row: its source in `outward`, or else its token [R S, 1].
  Value origins;
  /// [T, choices]: each token's sent rows.
  Value slots;
  /// [sent rows, k]: see `buildLocalIds`.
  Value localIds;
  Operation *firstSend = nullptr, *lastSend = nullptr;
  DenseMap<std::pair<Value, Payload>, Value> received;
};
} // namespace

LogicalResult Mover::checkSizes() {
  Location loc = route.getLoc();
  if (ranks * localExperts > MoEDialect::maxExperts)
    return emitError(loc) << to.slices << " slices of " << route.getExperts()
                          << " experts are over the limit of "
                          << MoEDialect::maxExperts;
  if (to.fixedTokens > INT32_MAX / ranks / k)
    return emitError(loc) << to.fixedTokens << " fixed tokens from each of "
                          << ranks << " ranks make 2^31 routes or more";
  Extent tokens = *getRows(ids);
  if (tokens.isStatic() && to.fixedTokens && tokens.times > to.fixedTokens)
    return emitError(loc) << "cannot send " << tokens.times
                          << " tokens in an exchange of " << to.fixedTokens;
  if (tokens.isStatic() && tokens.times > INT32_MAX / choices)
    return emitError(loc) << tokens.times << " tokens for " << choices
                          << " ranks each make 2^31 routes or more";
  return success();
}

/// [T, choices]: for each rank that a token goes to, its least expert there,
/// counting the experts of all the ranks before it too. The others are -1.
Value Mover::buildKeys() {
  // With fewer choices than owners, column c is for the owner of choice c,
  // provided that this is the token's least expert there.
  bool isByChoice = k < to.owners;
  SmallVector<GenericInput> inputs{{ids, {0, 2}}};
  if (isByChoice)
    inputs.push_back({ids, {0, 1}});
  Value least = b.reduce(
      {b.size(ids, 0), b.getIndexAttr(choices / to.slices)},
      arith::AtomicRMWKind::mins, b.getI32IntegerAttr(INT32_MAX), inputs,
      [&](ValueRange in) {
        Value owner = isByChoice ? getOwner(in[1]) : b.toI32(b.position(1));
        Value present = b.isPresent(in[0]);
        Value isThere = b.both(present, b.equal(getOwner(in[0]), owner));
        Value first = b.multiply(in[0], b.i32(k));
        Value order = b.add(first, b.toI32(b.position(2)));
        return b.select(isThere, order, b.i32(INT32_MAX));
      });
  return mapPerChoice({}, [&](ValueRange) {
    Value place = b.toI32(b.position(1));
    Value column = b.divide(place, b.i32(to.slices));
    Value order = b.at(least, {b.position(0), column});
    Value goes = b.less(order, b.i32(INT32_MAX));
    if (isByChoice)
      goes = b.both(goes, b.equal(remainder(order, k), column));
    Value id = b.divide(order, b.i32(k));
    Value firstRank = b.multiply(getOwner(id), b.i32(to.slices));
    Value rank = b.add(firstRank, remainder(place, to.slices));
    Value firstKey = b.multiply(rank, b.i32(localExperts));
    Value key = b.add(firstKey, remainder(id, localExperts));
    return b.select(goes, key, b.i32(-1));
  });
}

void Mover::planRagged(Value keys) {
  outward = RouteOp::create(b, keys, ranks * localExperts);
  origins = outward.getSources();
  slots = outward.getSlots();
}

/// Row d·S + t is token t, whether or not it goes to rank d.
void Mover::planFixed(Value keys) {
  int64_t rows = ranks * to.fixedTokens;
  origins = b.map({b.getIndexAttr(rows), b.getIndexAttr(1)}, b.getI32Type(), {},
                  [&](ValueRange) {
                    Value t = remainder(b.toI32(b.position(0)), to.fixedTokens);
                    Value tokens = b.createOrFold<tensor::DimOp>(ids, 0);
                    return b.select(b.less(b.toIndex(t), tokens), t, b.i32(-1));
                  });
  slots = mapPerChoice({keys}, [&](ValueRange in) {
    Value t = b.toI32(b.position(0)), size = b.i32(to.fixedTokens);
    Value row = b.add(b.multiply(getOwner(in[0]), size), t);
    Value slot = b.select(b.isPresent(in[0]), row, b.i32(-1));
    // The combine reports this slot, should a caller ignore `moe.max_rows`.
    return b.select(b.less(t, size), slot, b.i32(rows));
  });
  limitTokens();
}

/// For each sent row, 1 more than the numbers of the token's experts on that
/// rank. 0 is empty, as the dead rows of an exchange of integers are.
Value Mover::buildLocalIds(Value keys) {
  Value byRow = origins;
  if (!outward)
    byRow = tensor::CollapseShapeOp::create(
        b, origins, ArrayRef<ReassociationIndices>{{0, 1}});
  auto lookUp = [&](Value origin, Value row, Value choice) {
    Value token = origin, rank;
    if (outward) {
      token = b.divide(origin, b.i32(choices));
      rank = getOwner(b.at(keys, {token, remainder(origin, choices)}));
    } else {
      rank = b.divide(row, b.i32(to.fixedTokens));
    }
    Value id = b.at(ids, {token, choice});
    Value owner = b.divide(rank, b.i32(to.slices));
    Value isThere = b.equal(getOwner(id), owner);
    Value local = remainder(id, localExperts);
    local = b.add(local, b.i32(1));
    return b.select(isThere, local, b.i32(0));
  };
  auto body = [&](ValueRange in) {
    Value row = b.toI32(b.position(0)), choice = b.position(1);
    Value isLive = b.isPresent(in[0]), empty = b.i32(0);
    return b.when(isLive, [&] { return lookUp(in[0], row, choice); }, empty);
  };
  return b.map({b.size(byRow, 0), b.getIndexAttr(k)}, b.getI32Type(), {byRow},
               body);
}

/// If a rank has fewer experts than a token has routes, a column for each of
/// them is enough. The buffers there shrink alike.
Value Mover::compact(Value perRoute) {
  if (columns == k)
    return perRoute;
  TypedAttr zero = b.getZeroAttr(getElementTypeOrSelf(perRoute));
  return b.reduce({b.size(perRoute, 0), b.getIndexAttr(columns)},
                  isa<FloatAttr>(zero) ? arith::AtomicRMWKind::addf
                                       : arith::AtomicRMWKind::addi,
                  zero, {{localIds, {0, 2}}, {perRoute, {0, 2}}},
                  [&](ValueRange in) {
                    Value column = b.toI32(b.position(1));
                    Value isOwn = b.equal(in[0], b.add(column, b.i32(1)));
                    return b.select(isOwn, in[1], b.constant(zero));
                  });
}

Value Mover::exchange(Value rows, bool back) {
  Value counts = outward ? outward.getCounts() : Value(), size;
  if (outward && back)
    size = b.createOrFold<tensor::DimOp>(origins, 0);
  return AllToAllOp::create(b, rows, counts, size, ranks, to.stride, back,
                            /*tokens=*/true, outward ? choices : 1)
      .getResultRows();
}

/// Sends the tokens' rows of `tensor`, if there is one, as soon as it exists.
Value Mover::send(Value tensor, Payload payload) {
  if (!tensor)
    return nullptr;
  Value &result = received[{tensor, payload}];
  if (result)
    return result;
  // With no exchange between them, the copies share a stage.
  Operation *producer = tensor.getDefiningOp();
  if (producer && firstSend->isBeforeInBlock(producer))
    b.setInsertionPointAfter(producer);
  else
    b.setInsertionPoint(firstSend);
  bool isWeights = payload == Payload::Weights;
  if (isWeights && !getElementTypeOrSelf(tensor).isF32())
    tensor = b.convertAll(tensor, b.getF32Type());
  Value rows =
      outward ? Value(GatherOp::create(b, tensor, origins, nullptr, choices))
              : Value(CombineOp::create(b, tensor, origins, nullptr));
  if (isWeights)
    rows = compact(rows);
  if (rows.getDefiningOp()->isBeforeInBlock(lastSend))
    b.setInsertionPointAfter(lastSend);
  result = exchange(rows, /*back=*/false);
  lastSend = result.getDefiningOp();
  return result;
}

/// Gives the section's tensors rows for the routes of received tokens.
void Mover::resizeRows() {
  int64_t routes = std::max<int64_t>(getRows(route.getSources())->times, 1);
  auto factors = llvm::map_to_vector(section.rows.getAxes(), [&](Axis axis) {
    return std::max<int64_t>(getRows(axis.tensor)->times / routes, 1);
  });
  // Some of them are made before the route.
  b.setInsertionPointToStart(&function.front());
  for (auto [axis, factor] : llvm::zip_equal(section.rows.getAxes(), factors)) {
    OpFoldResult size =
        b.getIndexAttr(ranks * to.fixedTokens * columns * factor);
    if (outward) {
      Value bound = ReceiveBoundOp::create(b);
      size = b.multiply(bound, b.index(columns * factor));
    }
    resize(axis, size);
  }
}

void Mover::limitTokens() {
  Extent tokens = *getRows(ids);
  for (BlockArgument argument : function.getArguments()) {
    std::optional<Extent> rows = getRows(argument);
    if (tokens.isStatic() || tokens.times == 0 || !rows ||
        rows->argument != tokens.argument)
      continue;
    int64_t most = to.fixedTokens / tokens.times * rows->times;
    unsigned number = argument.getArgNumber();
    if (auto stated = function.getArgAttrOfType<IntegerAttr>(
            number, MoEDialect::maxRowsAttrName))
      most = std::min(most, stated.getInt());
    function.setArgAttr(number, MoEDialect::maxRowsAttrName,
                        b.getI64IntegerAttr(most));
  }
}

void Mover::move() {
  Value keys = buildKeys();
  to.fixedTokens ? planFixed(keys) : planRagged(keys);
  localIds = buildLocalIds(keys);
  Value raised = exchange(compact(localIds), /*back=*/false);
  firstSend = lastSend = raised.getDefiningOp();
  Value ownIds =
      b.map(b.sizes(raised), b.getI32Type(), {raised},
            [&](ValueRange in) { return b.subtract(in[0], b.i32(1)); });
  auto inward =
      RouteOp::create(b, ownIds, localExperts, /*by_choice=*/false,
                      std::max<int64_t>(to.sparsity * columns / k, 1));
  resizeRows();

  for (Operation *op : section.ops) {
    b.setLoc(op->getLoc());
    if (auto product = dyn_cast<ExpertMatmulOp>(op)) {
      product.getCountsMutable().assign(inward.getCounts());
    } else if (auto gather = dyn_cast<GatherOp>(op)) {
      Value x = send(gather.getX(), Payload::Tokens);
      gather.getXMutable().assign(x);
      gather.setK(columns);
      gather.getSourcesMutable().assign(inward.getSources());
      if (Value weights = send(gather.getWeights(), Payload::Weights))
        gather.getWeightsMutable().assign(weights);
    } else if (auto combine = dyn_cast<CombineOp>(op)) {
      Value weights = send(combine.getWeights(), Payload::Weights);
      b.setInsertionPoint(combine);
      Value sums =
          CombineOp::create(b, combine.getRows(), inward.getSlots(), weights);
      combine.getRowsMutable().assign(exchange(sums, /*back=*/true));
      combine.getSlotsMutable().assign(slots);
      combine.getWeightsMutable().clear();
    }
  }
}

LogicalResult moe::moveSection(const Section &section, Destinations to) {
  Mover mover(section, to);
  if (failed(mover.checkSizes()))
    return failure();
  mover.move();
  return success();
}
