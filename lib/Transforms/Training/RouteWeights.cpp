// Rewrites the gradients around a combine, y = Σ w · (A·Wᵀ + b). The rules give
//
//   dw = ⟨dy, A·Wᵀ + b⟩        dA = (w · dy)·W      dW = (w · dy)ᵀ·A
//
// which reads the experts' outputs and scales gathered rows. With P = dy·W,
//
//   dw = ⟨P, A⟩ + ⟨dy, b⟩      dA = w · P           dW = dyᵀ·(w · A)
//
// does neither, and all that is elementwise fits in the epilogue of P.

#include "../Matchers.h"
#include "Rules.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

/// An f32 sum of `tensors`, each times its factor.
static Value addUp(GenericBuilder &b, ArrayRef<Value> tensors,
                   ArrayRef<double> factors) {
  if (tensors.size() == 1 && factors.front() == 1)
    return tensors.front();
  SmallVector<GenericInput> inputs(tensors);
  return b.map(b.sizes(tensors.front()), b.getF32Type(), inputs,
               [&](ValueRange in) {
                 Value sum;
                 for (auto [element, factor] : llvm::zip_equal(in, factors)) {
                   Value wide = b.toF32(element);
                   Value term = b.multiply(wide, b.f32(float(factor)));
                   sum = sum ? b.add(sum, term) : term;
                 }
                 return sum;
               });
}

static Value gatherPlainly(GenericBuilder &b, Value x, Value sources,
                           int64_t k) {
  return GatherOp::create(b, x, sources, nullptr, k);
}

/// The sum of each route's row.
static Value sumRoutes(GenericBuilder &b, Value rows, Value slots) {
  int64_t width = cast<ShapedType>(rows.getType()).getDimSize(1);
  return RouteDotOp::create(b, buildOnes(b, slots, width, b.getF32Type()), rows,
                            slots);
}

/// ⟨x, rows⟩ for each route, without `rows` if they are a product.
static Value buildDot(GenericBuilder &b, Value x, Value rows, RouteOp route) {
  Value slots = route.getSlots();
  auto product = rows.getDefiningOp<ExpertMatmulOp>();
  if (!product || product.getCounts() != route.getCounts())
    return RouteDotOp::create(b, x, rows, slots);

  Value counts = route.getCounts();
  Value tokens = gatherPlainly(b, x, route.getSources(),
                               route.getIds().getType().getDimSize(1));
  Value pulled = ExpertMatmulOp::create(b, tokens, product.getWeights(), counts,
                                        nullptr, flip(product.getLayout()));
  Value terms = b.map(b.sizes(pulled), b.getF32Type(),
                      {pulled, product.getRows()}, [&](ValueRange in) {
                        Value element = b.toF32(in[0]);
                        return b.multiply(element, b.toF32(in[1]));
                      });
  Value dot = sumRoutes(b, terms, slots);
  if (!product.getBias())
    return dot;
  RankedTensorType bias = product.getBias().getType();
  Value column = tensor::ExpandShapeOp::create(
      b, bias.clone({bias.getDimSize(0), 1, bias.getDimSize(1)}),
      product.getBias(), ArrayRef<ReassociationIndices>{{0}, {1, 2}});
  Value biased =
      ExpertMatmulOp::create(b, tokens, column, counts, nullptr, Layout::OutIn);
  return addUp(b, {dot, sumRoutes(b, biased, slots)}, {1, 1});
}

/// The same for any sum of products. `dots` holds those that are built.
static Value distributeDot(GenericBuilder &b, Value x, Value rows,
                           RouteOp route, DenseMap<Value, Value> &dots) {
  if (Value known = dots.lookup(rows))
    return known;
  auto generic = rows.getDefiningOp<linalg::GenericOp>();
  std::optional<SmallVector<double>> factors =
      generic ? matchLinear(generic) : std::nullopt;
  auto dotWith = [&](Value term) {
    return distributeDot(b, x, term, route, dots);
  };
  Value dot = factors
                  ? addUp(b, llvm::map_to_vector(generic.getInputs(), dotWith),
                          *factors)
                  : buildDot(b, x, rows, route);
  return dots[rows] = dot;
}

/// A multiple of gathered rows is a gather with other weights.
static Value scaleWeights(GenericBuilder &b, linalg::GenericOp op) {
  std::optional<SmallVector<double>> factors = matchLinear(op);
  if (!factors || factors->size() != 1)
    return nullptr;
  auto gather = op.getInputs().front().getDefiningOp<GatherOp>();
  if (!gather || gather.getType() != op.getType(0))
    return nullptr;
  Value weights = gather.getWeights();
  if (!weights)
    weights = buildOnes(b, gather.getX(), gather.getK(), b.getF32Type());
  return GatherOp::create(b, gather.getX(), gather.getSources(),
                          addUp(b, weights, *factors), gather.getK());
}

static GatherOp getWeightedGather(Value rows) {
  auto gather = rows.getDefiningOp<GatherOp>();
  return gather && gather.getWeights() ? gather : nullptr;
}

static Value dropWeights(GenericBuilder &b, GatherOp op) {
  return gatherPlainly(b, op.getX(), op.getSources(), op.getK());
}

/// `rows`, each times the weight that `gather` gives it.
static Value applyWeights(GenericBuilder &b, GatherOp gather, Value rows) {
  Value column =
      GatherOp::create(b, buildOnes(b, gather.getX(), 1, b.getF32Type()),
                       gather.getSources(), gather.getWeights(), gather.getK());
  Value weights = tensor::CollapseShapeOp::create(
      b, column, ArrayRef<ReassociationIndices>{{0, 1}});
  Type element = getElementTypeOrSelf(rows);
  return b.map(b.sizes(rows), element, {rows, weights}, [&](ValueRange in) {
    return b.convert(b.multiply(b.toF32(in[0]), in[1]), element);
  });
}

static Value weighAfter(GenericBuilder &b, ExpertMatmulOp op) {
  GatherOp gather = getWeightedGather(op.getRows());
  if (!gather || op.getBias())
    return nullptr;
  return applyWeights(b, gather,
                      ExpertMatmulOp::create(b, dropWeights(b, gather),
                                             op.getWeights(), op.getCounts(),
                                             nullptr, op.getLayout()));
}

static Value weighOtherSide(GenericBuilder &b, OuterProductOp op) {
  Value factors[] = {op.getLhs(), op.getRhs()};
  int side = getWeightedGather(factors[0]) ? 0 : 1;
  GatherOp gather = getWeightedGather(factors[side]);
  if (!gather || factors[1 - side].getDefiningOp<GatherOp>())
    return nullptr;
  factors[side] = dropWeights(b, gather);
  factors[1 - side] = applyWeights(b, gather, factors[1 - side]);
  return OuterProductOp::create(b, op.getType().getElementType(), factors[0],
                                factors[1], op.getCounts());
}

void moe::moveRouteWeights(ArrayRef<Operation *> ops) {
  llvm::DenseSet<Operation *> gradients(llvm::from_range, ops);
  for (Operation *op : ops) {
    GenericBuilder b(op->getLoc(), op);
    Value better =
        llvm::TypeSwitch<Operation *, Value>(op)
            .Case([&](linalg::GenericOp generic) {
              return scaleWeights(b, generic);
            })
            .Case(
                [&](ExpertMatmulOp product) { return weighAfter(b, product); })
            .Case(
                [&](OuterProductOp outer) { return weighOtherSide(b, outer); })
            .Case([&](RouteDotOp dot) -> Value {
              auto route = dot.getSlots().getDefiningOp<RouteOp>();
              // Rows that the backward pass computes are at hand anyway.
              if (!route || gradients.contains(dot.getRows().getDefiningOp()))
                return nullptr;
              DenseMap<Value, Value> dots;
              return distributeDot(b, dot.getX(), dot.getRows(), route, dots);
            })
            .Default(Value());
    if (!better)
      continue;
    op->getResult(0).replaceAllUsesWith(better);
    gradients.insert(better.getDefiningOp());
  }
}
