// Cuts a reduction over the tokens into parts, each a row of a row stage.

#include "moe/Transforms/Reductions.h"
#include "Generics.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace moe;
using Values = GenericBuilder::Values;

/// Enough parts to fill a GPU, unless their results would leave the cache.
static constexpr int64_t mostParts = 256, mostPartialElements = 1 << 20;
/// With a static token count, the fewest terms that are worth a part.
static constexpr int64_t fewestTerms = 16;
/// With a static token count, the terms that one team sums as quickly.
static constexpr int64_t teamTerms = 4096;

Operation *moe::getCombiner(linalg::GenericOp op, unsigned result) {
  Value total = op.getRegionOutputArgs()[result];
  Operation *combiner = op.getBody()->back().getOperand(result).getDefiningOp();
  bool isPlain = total.hasOneUse() && *total.user_begin() == combiner &&
                 combiner->hasOneUse() && combiner->getNumOperands() == 2 &&
                 arith::getNeutralElement(combiner);
  return isPlain ? combiner : nullptr;
}

/// A reduction loop that is dynamic, or else that runs down the rows of an
/// input with all of the result's axes.
static std::optional<unsigned> findTokenLoop(linalg::GenericOp op) {
  SmallVector<int64_t> sizes = op.getStaticLoopRanges();
  SmallVector<unsigned> parallel, reductions;
  op.getParallelDims(parallel);
  op.getReductionDims(reductions);
  int64_t dynamicLoops = llvm::count_if(sizes, ShapedType::isDynamic);
  for (unsigned loop : reductions) {
    auto hasTokenRows = [&](AffineMap map) {
      return map.getNumResults() > 0 &&
             map.getResult(0).isFunctionOfDim(loop) &&
             llvm::all_of(parallel, [&](unsigned column) {
               return sizes[column] == 1 || map.isFunctionOfDim(column);
             });
    };
    if (dynamicLoops == 0
            ? llvm::any_of(op.getIndexingMapsArray(), hasTokenRows)
            : dynamicLoops == 1 && ShapedType::isDynamic(sizes[loop]))
      return loop;
  }
  return std::nullopt;
}

namespace {
/// Which of an op's loops are cut, spread over a partial result, and nested.
struct SplitPlan {
  SplitPlan(linalg::GenericOp op, unsigned tokenLoop);

  unsigned tokenLoop;
  SmallVector<int64_t> sizes;
  /// The loops along which a partial result lies, as `height` × `width`.
  SmallVector<unsigned> columns;
  int64_t height = 1, width = 1;
  /// Whether the one column is a reduction, spread so that it has lanes.
  bool reducesColumns = false;
  SmallVector<unsigned> nested;
  int64_t parts = 1;
};

/// One result of a generic, as parallel generics with a loop in their bodies.
class Splitter {
public:
  Splitter(linalg::GenericOp op, unsigned result, const SplitPlan &plan)
      : b(op.getLoc(), op), op(op), result(result), plan(plan),
        combiner(getCombiner(op, result)),
        neutral(*arith::getNeutralElement(combiner)),
        init(*op.getDpsInitOperand(result)) {}

  Value split();

private:
  /// Where a body is in the partial results.
  struct Place {
    Value part, row, column;
    /// For each loop of the op.
    Values indices;
  };
  Value forEachPlace(int64_t parts, function_ref<Value(Place &)> body);
  Value read(OpOperand &operand, const Place &place);
  Value combine(Value total, Value term);
  Value addTerm(const Place &place, Value total);
  Value addTerms(ArrayRef<unsigned> loops, Place &place, Value total);
  Value reduceParts();
  Value combineParts(Value partials);
  Value reduceColumns(Value totals);
  Value reshape(Value tensor, ArrayRef<int64_t> shape);

  GenericBuilder b;
  linalg::GenericOp op;
  unsigned result;
  const SplitPlan &plan;
  Operation *combiner;
  TypedAttr neutral;
  OpOperand &init;
};
} // namespace

SplitPlan::SplitPlan(linalg::GenericOp op, unsigned tokenLoop)
    : tokenLoop(tokenLoop), sizes(op.getStaticLoopRanges()) {
  for (AffineExpr axis : op.getIndexingMapsArray().back().getResults())
    if (auto loop = dyn_cast<AffineDimExpr>(axis);
        loop && sizes[loop.getPosition()] != 1)
      columns.push_back(loop.getPosition());
  op.getReductionDims(nested);
  llvm::erase(nested, tokenLoop);
  reducesColumns = columns.empty() && !nested.empty();
  if (reducesColumns)
    columns.push_back(nested.pop_back_val());
  for (unsigned loop : columns)
    height *= std::exchange(width, sizes[loop]);
  if (height * width == 0)
    return;
  parts = std::min(mostParts, mostPartialElements / (height * width));
  if (int64_t tokens = sizes[tokenLoop]; ShapedType::isStatic(tokens))
    parts = columns.empty() && tokens <= teamTerms
                ? 1
                : std::min(parts, tokens / fewestTerms);
}

/// [`parts` · height, width]
Value Splitter::forEachPlace(int64_t parts, function_ref<Value(Place &)> body) {
  SmallVector<OpFoldResult> sizes{b.getIndexAttr(parts * plan.height),
                                  b.getIndexAttr(plan.width)};
  return b.map(sizes, neutral.getType(), {}, [&](ValueRange) {
    Value rest = b.position(0);
    Place place{.column = b.position(1),
                .indices = Values(op.getNumLoops(), b.index(0))};
    place.row = arith::RemSIOp::create(b, rest, b.index(plan.height));
    for (unsigned loop : llvm::reverse(plan.columns)) {
      if (loop == plan.columns.back()) {
        place.indices[loop] = place.column;
        continue;
      }
      Value size = b.index(plan.sizes[loop]);
      place.indices[loop] = arith::RemSIOp::create(b, rest, size);
      rest = b.divide(rest, size);
    }
    place.part = rest;
    return body(place);
  });
}

Value Splitter::read(OpOperand &operand, const Place &place) {
  if (op.isScalar(&operand))
    return operand.get();
  Values indices;
  for (AffineExpr axis : op.getMatchingIndexingMap(&operand).getResults()) {
    auto loop = dyn_cast<AffineDimExpr>(axis);
    indices.push_back(loop ? place.indices[loop.getPosition()] : b.index(0));
  }
  return b.at(operand.get(), indices);
}

Value Splitter::combine(Value total, Value term) {
  Operation *copy = b.clone(*combiner);
  copy->setOperands({total, term});
  return copy->getResult(0);
}

/// A copy of the op's body.
Value Splitter::addTerm(const Place &place, Value total) {
  IRMapping mapping;
  for (OpOperand &operand : op->getOpOperands())
    if (BlockArgument element = op.getMatchingBlockArgument(&operand);
        !element.use_empty())
      mapping.map(element, &operand == &init ? total : read(operand, place));
  for (Operation &inner : op.getBody()->without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(inner))
      mapping.map(index.getResult(), place.indices[index.getDim()]);
    else
      b.clone(inner, mapping);
  }
  return mapping.lookup(op.getBody()->back().getOperand(result));
}

Value Splitter::addTerms(ArrayRef<unsigned> loops, Place &place, Value total) {
  if (loops.empty())
    return addTerm(place, total);
  return b.loop(b.index(plan.sizes[loops.front()]), total,
                [&](Value index, ValueRange totals) {
                  place.indices[loops.front()] = index;
                  return Values{addTerms(loops.drop_front(), place, totals[0])};
                })[0];
}

Value Splitter::reduceParts() {
  Value operand;
  unsigned axis;
  (void)op.mapIterationSpaceDimToOperandDim(plan.tokenLoop, operand, axis);
  Value tokens = b.createOrFold<tensor::DimOp>(operand, axis);
  return forEachPlace(plan.parts, [&](Place &place) {
    Value padded = b.add(tokens, b.index(plan.parts - 1));
    Value length = b.divide(padded, b.index(plan.parts));
    Value first = b.multiply(place.part, length);
    Value count = arith::MinSIOp::create(b, length, b.subtract(tokens, first));
    return b.loop(count, b.constant(neutral), [&](Value i, ValueRange totals) {
      place.indices[plan.tokenLoop] = b.add(first, i);
      return Values{addTerms(plan.nested, place, totals[0])};
    })[0];
  });
}

Value Splitter::combineParts(Value partials) {
  return forEachPlace(1, [&](Place &place) {
    Value start = plan.reducesColumns ? b.constant(neutral) : read(init, place);
    return b.loop(
        b.index(plan.parts), start, [&](Value part, ValueRange totals) {
          Value row = b.add(b.multiply(part, b.index(plan.height)), place.row);
          return Values{
              combine(totals[0], b.at(partials, {row, place.column}))};
        })[0];
  });
}

/// Between any static shapes with as many elements.
Value Splitter::reshape(Value tensor, ArrayRef<int64_t> shape) {
  auto from = cast<RankedTensorType>(tensor.getType());
  if (from.getShape() == shape)
    return tensor;
  // One element has rank 0, and others pass through rank 1.
  bool isSingle = from.getNumElements() == 1;
  RankedTensorType flat = isSingle ? from.clone(ArrayRef<int64_t>())
                                   : from.clone({from.getNumElements()});
  auto groupAll = [&](int64_t rank) {
    return SmallVector<ReassociationIndices>(
        flat.getRank(), llvm::to_vector<2>(llvm::seq(rank)));
  };
  if (from != flat)
    tensor = tensor::CollapseShapeOp::create(b, flat, tensor,
                                             groupAll(from.getRank()));
  if (flat.getShape() == shape)
    return tensor;
  return tensor::ExpandShapeOp::create(b, from.clone(shape), tensor,
                                       groupAll(int64_t(shape.size())));
}

/// From [1, width] to rank 0.
Value Splitter::reduceColumns(Value totals) {
  Value start = reshape(init.get(), {});
  SmallVector<AffineMap> maps{b.getMultiDimIdentityMap(2),
                              AffineMap::get(2, 0, b.getContext())};
  auto body = [&](OpBuilder &, Location, ValueRange in) {
    linalg::YieldOp::create(b, combine(in[1], in[0]));
  };
  return linalg::GenericOp::create(
             b, start.getType(), totals, start, maps,
             SmallVector(2, utils::IteratorType::reduction), body)
      .getResult(0);
}

Value Splitter::split() {
  Value totals = combineParts(reduceParts());
  return reshape(plan.reducesColumns ? reduceColumns(totals) : totals,
                 op.getShape(&init));
}

void moe::splitTokenReduction(linalg::GenericOp op) {
  std::optional<unsigned> tokenLoop = findTokenLoop(op);
  auto isPlain = [&](OpResult result) {
    return cast<ShapedType>(result.getType()).hasStaticShape() &&
           getCombiner(op, result.getResultNumber());
  };
  if (!tokenLoop || !llvm::all_of(op->getResults(), isPlain))
    return;
  SplitPlan plan(op, *tokenLoop);
  if (plan.parts < 2)
    return;
  for (OpResult result : op->getResults())
    result.replaceAllUsesWith(
        Splitter(op, result.getResultNumber(), plan).split());
  op.erase();
}
