// The rule of `linalg.generic`. A sweep through a copy of its body gives a term
// for each element that it reads. A generic over the same loops then sums those
// terms over the loops that do not index the element.

#include "../Matchers.h"
#include "Rules.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Views.h"

#include "llvm/ADT/SmallBitVector.h"

using namespace mlir;
using namespace moe;

/// Builds a generic that sums `body` over the loops that `resultMap` lacks.
static Value buildSum(GenericBuilder &b, ArrayRef<OpFoldResult> loopSizes,
                      SmallVector<Value> inputs, SmallVector<AffineMap> maps,
                      AffineMap resultMap, Type element,
                      GenericBuilder::Body body) {
  SmallVector<utils::IteratorType> iterators;
  for (auto [loop, size] : llvm::enumerate(loopSizes)) {
    bool isSummed = !resultMap.isFunctionOfDim(loop);
    iterators.push_back(isSummed ? utils::IteratorType::reduction
                                 : utils::IteratorType::parallel);
    // Some operand has to give each loop its bound.
    if (isSummed && llvm::none_of(maps, [&](AffineMap map) {
          return map.isFunctionOfDim(loop);
        })) {
      inputs.push_back(tensor::EmptyOp::create(b, size, b.getF32Type()));
      maps.push_back(
          AffineMap::get(loopSizes.size(), 0, b.getAffineDimExpr(loop)));
    }
  }
  auto sizes =
      llvm::map_to_vector(resultMap.getResults(), [&](AffineExpr expr) {
        auto loop = dyn_cast<AffineDimExpr>(expr);
        return loop ? loopSizes[loop.getPosition()] : b.getIndexAttr(1);
      });
  bool sums = llvm::is_contained(iterators, utils::IteratorType::reduction);
  if (sums)
    element = getWideType(element);
  Value init = sums ? b.filled(sizes, b.getZeroAttr(element))
                    : tensor::EmptyOp::create(b, sizes, element);
  maps.push_back(resultMap);
  auto emitBody = [&](OpBuilder &, Location, ValueRange in) {
    Value term = b.convert(body(in), element);
    linalg::YieldOp::create(b, sums ? b.add(in.back(), term) : term);
  };
  return linalg::GenericOp::create(b, init.getType(), inputs, init, maps,
                                   iterators, emitBody)
      .getResult(0);
}

/// Whether the body only ever adds to `total`, and yields it as `result`.
static bool isSum(BlockArgument total, unsigned result) {
  llvm::SmallPtrSet<Value, 4> sums{total};
  auto holdsTotal = [&](Value value) { return sums.contains(value); };
  Block *body = total.getOwner();
  for (Operation &op : body->without_terminator()) {
    auto count = llvm::count_if(op.getOperands(), holdsTotal);
    if (count == 0 && llvm::none_of(getInputs(&op), holdsTotal))
      continue;
    bool adds =
        isa<arith::SelectOp>(op)
            ? count == 2
            : count == 1 &&
                  (isa<arith::AddFOp, arith::ExtFOp, arith::TruncFOp>(op) ||
                   (isa<arith::SubFOp>(op) && holdsTotal(op.getOperand(0))) ||
                   (isa<math::FmaOp>(op) && holdsTotal(op.getOperand(2))));
    if (!adds)
      return false;
    sums.insert(op.getResult(0));
  }
  ValueRange yielded = body->getTerminator()->getOperands();
  return holdsTotal(yielded[result]) &&
         llvm::count_if(yielded, holdsTotal) == 1;
}

/// If `next` is the greater or lesser of `total` and a candidate, the
/// candidate.
static Value matchExtremum(Value next, Value total) {
  Operation *op = next.getDefiningOp();
  ValueRange pair;
  if (isa_and_nonnull<arith::MaximumFOp, arith::MaxNumFOp, arith::MinimumFOp,
                      arith::MinNumFOp>(op))
    pair = op->getOperands();
  if (auto select = dyn_cast_or_null<arith::SelectOp>(op))
    if (auto test = select.getCondition().getDefiningOp<arith::CmpFOp>();
        test && llvm::is_contained(test.getOperands(), select.getTrueValue()) &&
        llvm::is_contained(test.getOperands(), select.getFalseValue()))
      pair = op->getOperands().drop_front();
  if (!llvm::is_contained(pair, total))
    return nullptr;
  return pair[0] == total ? pair[1] : pair[0];
}

static LogicalResult refuseRunningTotal(Operation *op) {
  return op->emitOpError("has no rule of differentiation for a reduction whose "
                         "terms depend on a running total");
}

static bool isSameSize(OpFoldResult a, OpFoldResult b) {
  auto first = dyn_cast<Value>(a), second = dyn_cast<Value>(b);
  return first && second ? haveSameRows(first, second) : a == b;
}

namespace {
class GenericRule {
public:
  GenericRule(GenericBuilder &b, linalg::GenericOp op, Adjoints &adjoints);
  LogicalResult run();

private:
  /// What some scalars of the body are computed from.
  struct Cone {
    SetVector<Value> values;
    llvm::SmallBitVector loops;
  };
  Cone findCone(ValueRange scalars);

  Value read(Value tensor, AffineMap map);
  Value sum(Value term, AffineMap map, Type element,
            llvm::SmallBitVector skippedLoops = {});
  LogicalResult seed(OpOperand &init, Value gradient);
  AffineMap indexBy(const llvm::SmallBitVector &loops);
  Value repeatExtremum(OpOperand &init, Value &candidate);
  void seedExtremum(OpOperand &init, Value candidate, Value gradient);
  Value scatter(Value term, Value tensor, ValueRange indices);
  Value skipDeadRows(Value term, AffineMap sumMap);
  Value sumForOperand(Value term, OpOperand &operand);

  GenericBuilder &b;
  linalg::GenericOp op;
  Adjoints &adjoints, scalars;
  /// Is erased in the end. Its body grows more arguments, and the terms.
  OwningOpRef<linalg::GenericOp> copy;
  Block &body;
  GenericBuilder inside;
  /// For each argument of the body.
  SmallVector<Value> tensors;
  SmallVector<AffineMap> maps;
  SmallVector<OpFoldResult> loopSizes;
};
} // namespace

GenericRule::GenericRule(GenericBuilder &b, linalg::GenericOp op,
                         Adjoints &adjoints)
    : b(b), op(op), adjoints(adjoints), scalars(&adjoints),
      copy(cast<linalg::GenericOp>(b.clone(*op))), body(*copy->getBody()),
      inside(op.getLoc(), body.getTerminator()), tensors(op.getOperands()),
      maps(op.getIndexingMapsArray()) {
  for (auto [loop, size] : llvm::enumerate(op.getStaticLoopRanges())) {
    Value operand;
    unsigned axis;
    (void)op.mapIterationSpaceDimToOperandDim(loop, operand, axis);
    loopSizes.push_back(ShapedType::isStatic(size) ? b.getIndexAttr(size)
                                                   : b.size(operand, axis));
  }
}

/// Gives the body an element of one more tensor.
Value GenericRule::read(Value tensor, AffineMap map) {
  tensors.push_back(tensor);
  maps.push_back(map);
  return body.addArgument(getElementTypeOrSelf(tensor), op.getLoc());
}

GenericRule::Cone GenericRule::findCone(ValueRange from) {
  Cone cone{{llvm::from_range, from}, llvm::SmallBitVector(loopSizes.size())};
  for (size_t i = 0; i < cone.values.size(); ++i) {
    Value value = cone.values[i];
    if (value.getParentBlock() != &body)
      continue;
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      cone.loops |= ~getUnusedDimsBitVector(maps[argument.getArgNumber()]);
      continue;
    }
    Operation *producer = value.getDefiningOp();
    producer->walk(
        [&](linalg::IndexOp index) { cone.loops.set(index.getDim()); });
    cone.values.insert_range(getInputs(producer));
  }
  return cone;
}

/// A tensor, indexed by `map`, of the sums of `term` over the other loops.
Value GenericRule::sum(Value term, AffineMap map, Type element,
                       llvm::SmallBitVector skippedLoops) {
  if (auto same = dyn_cast<BlockArgument>(skipWidening(term));
      same && isa<FloatType>(element) && maps[same.getArgNumber()] == map &&
      map.isPermutation())
    return tensors[same.getArgNumber()];

  skippedLoops.resize(loopSizes.size());
  SmallVector<OpFoldResult> sizes;
  SmallVector<unsigned> newLoops;
  for (auto [loop, size] : llvm::enumerate(loopSizes)) {
    newLoops.push_back(sizes.size());
    if (!skippedLoops[loop])
      sizes.push_back(size);
  }
  SetVector<Value> needed = findCone(term).values;
  SmallVector<Value> arguments, inputs;
  SmallVector<AffineMap> inputMaps;
  for (auto [argument, tensor, own] :
       llvm::zip_equal(body.getArguments(), tensors, maps))
    if (needed.contains(argument)) {
      arguments.push_back(argument);
      inputs.push_back(tensor);
      inputMaps.push_back(compressDims(own, skippedLoops));
    }
  auto copyTerm = [&](ValueRange in) {
    IRMapping mapping;
    mapping.map(arguments, in);
    for (Operation &inner : body)
      if (llvm::any_of(inner.getResults(),
                       [&](Value result) { return needed.contains(result); }))
        b.clone(inner, mapping)->walk([&](linalg::IndexOp index) {
          index.setDim(newLoops[index.getDim()]);
        });
    return mapping.lookupOrDefault(term);
  };
  return buildSum(b, sizes, inputs, inputMaps, compressDims(map, skippedLoops),
                  element, copyTerm);
}

/// The map to a tensor over `loops`, whose first size may then be dynamic.
AffineMap GenericRule::indexBy(const llvm::SmallBitVector &loops) {
  auto order = llvm::to_vector_of<unsigned>(loops.set_bits());
  llvm::sort(order, [&](unsigned a, unsigned b) {
    return std::pair(isa<Attribute>(loopSizes[a]), a) <
           std::pair(isa<Attribute>(loopSizes[b]), b);
  });
  return AffineMap::getMultiDimMapWithTargets(loopSizes.size(), order,
                                              b.getContext());
}

/// A candidate that is computed twice may differ in its last place, and then
/// equal no extremum. So this stores the candidates, makes `candidate` the
/// stored one, and gives the extremum of those.
Value GenericRule::repeatExtremum(OpOperand &init, Value &candidate) {
  unsigned number = op.getTiedOpResult(&init).getResultNumber();
  Operation *combiner =
      body.getTerminator()->getOperand(number).getDefiningOp();
  AffineMap all = indexBy(llvm::SmallBitVector(loopSizes.size(), true));
  Type type = candidate.getType();
  Value stored =
      sum(isNarrow(type) ? RoundedOp::create(inside, candidate) : candidate,
          all, type);
  auto combine = [&](OpBuilder &, Location, ValueRange in) {
    IRMapping mapping;
    mapping.map(candidate, in[0]);
    mapping.map(body.getArgument(init.getOperandNumber()), in[1]);
    if (auto select = dyn_cast<arith::SelectOp>(combiner))
      b.clone(*select.getCondition().getDefiningOp(), mapping);
    linalg::YieldOp::create(b, b.clone(*combiner, mapping)->getResults());
  };
  auto extremum =
      linalg::GenericOp::create(b, init.get().getType(), stored, init.get(),
                                ArrayRef{all, op.getMatchingIndexingMap(&init)},
                                op.getIteratorTypesArray(), combine);
  candidate = read(stored, all);
  return extremum.getResult(0);
}

/// The candidates that equal the extremum share its gradient, unless a constant
/// initial value does too.
void GenericRule::seedExtremum(OpOperand &init, Value candidate,
                               Value gradient) {
  AffineMap map = op.getMatchingIndexingMap(&init);
  Value stored = candidate;
  Value result = isa<BlockArgument>(skipWidening(candidate))
                     ? op.getTiedOpResult(&init)
                     : repeatExtremum(init, stored);
  Type wide = getWideType(candidate.getType());
  Value wins = inside.equal(stored, read(result, map));
  Value ties = sum(arith::UIToFPOp::create(inside, wide, wins), map, wide);
  Value share =
      b.map(b.sizes(result), wide, {gradient, ties, init.get(), result},
            [&](ValueRange in) {
              double others = getSplatValue(init.get()) ? INFINITY : 1;
              Value withInit =
                  b.add(in[1], b.constant(b.getFloatAttr(wide, others)));
              Value count = b.select(b.equal(in[2], in[3]), withInit, in[1]);
              return b.divide(widenScalar(b, in[0]), count);
            });
  scalars.add(candidate, [&] {
    Value zero = inside.constant(b.getZeroAttr(wide));
    return inside.select(wins, read(share, map), zero);
  });
  adjoints.add(init.get(), [&] {
    return b.map(b.sizes(result), wide, {share, init.get(), result},
                 [&](ValueRange in) {
                   Value zero = b.constant(b.getZeroAttr(wide));
                   return b.select(b.equal(in[1], in[2]), in[0], zero);
                 });
  });
}

/// Starts the sweep from the gradient of the result that `init` becomes.
LogicalResult GenericRule::seed(OpOperand &init, Value gradient) {
  AffineMap map = op.getMatchingIndexingMap(&init);
  unsigned result = op.getTiedOpResult(&init).getResultNumber();
  BlockArgument total = body.getArgument(init.getOperandNumber());
  Value next = body.getTerminator()->getOperand(result);
  if (op.getNumReductionLoops() != 0 && !isSum(total, result)) {
    Value candidate = matchExtremum(next, total);
    if (!candidate)
      return op.emitOpError("has no rule of differentiation for a reduction "
                            "that is not a sum, a maximum or a minimum");
    if (findCone(candidate).values.contains(total))
      return refuseRunningTotal(op);
    seedExtremum(init, candidate, gradient);
    return success();
  }
  if (op.getNumReductionLoops() != 0)
    adjoints.add(init.get(), [&] { return gradient; });
  // The gradients of a 16-bit product are 16-bit products, for tensor cores.
  if (matchContraction(op) &&
      body.getArgument(0).getType() == body.getArgument(1).getType())
    gradient = convertTensor(b, gradient, body.getArgument(0).getType());
  scalars.add(next, [&] { return widenScalar(inside, read(gradient, map)); });
  return success();
}

/// The gradient of `tensor` from a lookup. Each of its elements sums the terms
/// whose indices name it, so that nothing is written twice.
Value GenericRule::scatter(Value term, Value tensor, ValueRange indices) {
  llvm::SmallBitVector used = findCone(indices).loops;
  auto getMap = [&](size_t loops, ArrayRef<unsigned> targets) {
    return AffineMap::getMultiDimMapWithTargets(loops, targets, b.getContext());
  };
  AffineMap keptMap = indexBy(used);
  Type wide = term.getType();
  SmallVector<Value> inputs{sum(term, keptMap, wide)};

  // The new loops are the tensor's axes, and then the other kept ones.
  SmallVector<OpFoldResult> sizes = b.sizes(tensor);
  llvm::SmallDenseMap<unsigned, unsigned> newLoops;
  SmallVector<unsigned> computedAxes;
  for (auto [axis, index] : llvm::enumerate(indices)) {
    auto loop = index.getDefiningOp<linalg::IndexOp>();
    if (loop && isSameSize(loopSizes[loop.getDim()], sizes[axis]) &&
        newLoops.try_emplace(loop.getDim(), axis).second)
      continue;
    computedAxes.push_back(axis);
    inputs.push_back(sum(index, keptMap, b.getI32Type(), ~used));
  }
  auto targets =
      llvm::map_to_vector(keptMap.getResults(), [&](AffineExpr expr) {
        unsigned loop = cast<AffineDimExpr>(expr).getPosition();
        if (newLoops.try_emplace(loop, sizes.size()).second)
          sizes.push_back(loopSizes[loop]);
        return newLoops[loop];
      });
  auto keepIfNamed = [&](ValueRange in) {
    Value zero = b.constant(b.getZeroAttr(wide)),
          value = b.convert(in[0], wide);
    for (auto [axis, index] : llvm::zip(computedAxes, in.drop_front()))
      value = b.select(b.equal(index, b.toI32(b.position(axis))), value, zero);
    return value;
  };
  auto axes = llvm::to_vector(llvm::seq<unsigned>(indices.size()));
  return buildSum(
      b, sizes, inputs,
      SmallVector<AffineMap>(inputs.size(), getMap(sizes.size(), targets)),
      getMap(sizes.size(), axes), wide, keepIfNamed);
}

/// Keeps dead rows out of a sum over all rows, since 0 times their NaN is NaN.
Value GenericRule::skipDeadRows(Value term, AffineMap sumMap) {
  Value counts = adjoints.hiddenDeadRows.lookup(op);
  AffineMap resultMap = op.getIndexingMapsArray().back();
  auto row = counts && resultMap.getNumResults() > 0
                 ? dyn_cast<AffineDimExpr>(resultMap.getResult(0))
                 : nullptr;
  if (!row || sumMap.isFunctionOfDim(row.getPosition()))
    return term;
  // A product of zeroed rows is still an outer product, and so fast.
  if (matchContraction(op)) {
    for (auto [tensor, map] : llvm::zip_equal(tensors, maps))
      if (map.getNumResults() == 2 && map.getResult(0) == row &&
          isStageFloat(tensor))
        tensor = ZeroDeadRowsOp::create(b, tensor, counts);
    return term;
  }
  Value ones = buildOnes(b, op.getResult(0), 1, b.getF32Type());
  Value live =
      read(ZeroDeadRowsOp::create(b, ones, counts),
           AffineMap::get(loopSizes.size(), 0,
                          {row, b.getAffineConstantExpr(0)}, b.getContext()));
  return inside.select(inside.equal(live, inside.f32(1)), term,
                       inside.constant(b.getZeroAttr(term.getType())));
}

Value GenericRule::sumForOperand(Value term, OpOperand &operand) {
  AffineMap map = op.getMatchingIndexingMap(&operand);
  term = skipDeadRows(term, map);
  bool readsAll = llvm::all_of(
      llvm::zip_equal(map.getResults(), op.getShape(&operand)), [](auto axis) {
        return isa<AffineDimExpr>(std::get<0>(axis)) || std::get<1>(axis) == 1;
      });
  if (readsAll)
    return sum(term, map, getElementTypeOrSelf(operand.get()));
  auto indices = llvm::map_to_vector(map.getResults(), [&](AffineExpr expr) {
    auto loop = dyn_cast<AffineDimExpr>(expr);
    return loop ? inside.position(loop.getPosition()) : inside.index(0);
  });
  return scatter(term, operand.get(), indices);
}

LogicalResult GenericRule::run() {
  SmallVector<Operation *> ops = listOps(body);
  SmallVector<Value> totals;
  for (auto [operand, argument] :
       llvm::zip_equal(op->getOpOperands(), body.getArguments())) {
    if (op.isDpsInit(&operand) && op.getNumReductionLoops() != 0)
      totals.push_back(argument);
    else if (adjoints.isActive(operand.get()))
      scalars.activate(argument);
  }
  scalars.follow(ops);
  for (OpOperand &init : op.getDpsInitsMutable())
    if (Value gradient = adjoints.get(b, op.getTiedOpResult(&init));
        gradient && failed(seed(init, gradient)))
      return failure();
  if (failed(scalars.propagate(inside, ops)))
    return failure();

  SmallVector<Value> terms;
  for (OpOperand &operand : op->getOpOperands())
    if (Value term =
            scalars.get(inside, body.getArgument(operand.getOperandNumber()))) {
      terms.push_back(term);
      adjoints.add(operand.get(), [&] { return sumForOperand(term, operand); });
    }
  for (auto lookup : llvm::to_vector(body.getOps<tensor::ExtractOp>()))
    if (Value term = scalars.get(inside, lookup)) {
      terms.push_back(term);
      adjoints.add(lookup.getTensor(), [&] {
        AffineMap none = AffineMap::get(loopSizes.size(), 0, b.getContext());
        return scatter(skipDeadRows(term, none), lookup.getTensor(),
                       lookup.getIndices());
      });
    }
  SetVector<Value> needed = findCone(terms).values;
  if (llvm::any_of(totals, [&](Value total) { return needed.contains(total); }))
    return refuseRunningTotal(op);
  return success();
}

static LogicalResult differentiateGeneric(GenericBuilder &b,
                                          linalg::GenericOp op,
                                          Adjoints &adjoints) {
  for (AffineMap map : op.getIndexingMapsArray())
    if (!map.isProjectedPermutation(/*allowZeroInResults=*/true))
      return op.emitOpError("has no rule of differentiation for the indexing "
                            "map ")
             << AffineMapAttr::get(map) << ", which is not a projection";
  // Scalars that a body can compute by itself have been moved into it.
  for (Value input : getInputs(op))
    if (!isa<TensorType>(input.getType()) && adjoints.isActive(input) &&
        input.isUsedOutsideOfBlock(op->getBlock()))
      return op.emitOpError("has no rule of differentiation for a scalar from "
                            "outside its body");
  return GenericRule(b, op, adjoints).run();
}

/// The generic's rule scatters a lookup's gradient.
static LogicalResult differentiateLookup(GenericBuilder &, tensor::ExtractOp op,
                                         Adjoints &) {
  if (!isa<linalg::GenericOp>(op->getParentOp()))
    return op.emitOpError("has no rule of differentiation but directly in the "
                          "body of a linalg.generic");
  return success();
}

void moe::attachGenericRule(MLIRContext &context) {
  attachRule<linalg::GenericOp, differentiateGeneric>(context);
  attachRule<tensor::ExtractOp, differentiateLookup>(context);
}
