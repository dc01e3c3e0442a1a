// Brings dense MLPs to the forms that experts have.

#include "Partition.h"

#include "../Generics.h"
#include "../Matchers.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

void moe::separateInits(func::FuncOp function) {
  for (auto op : llvm::to_vector(function.getOps<linalg::GenericOp>())) {
    if (!matchProduct(op) || isZeros(op.getOutputs().front()))
      continue;
    Value init = op.getOutputs().front(), product = op.getResult(0);
    GenericBuilder b(op.getLoc(), op);
    SmallVector<OpFoldResult> sizes = b.sizes(init);
    op.getOutputsMutable().assign(b.filled(sizes, b.getF32FloatAttr(0)));
    b.setInsertionPointAfter(op);
    Value sum = b.map(sizes, b.getF32Type(), {product, init},
                      [&](ValueRange in) { return b.add(in[0], in[1]); });
    product.replaceAllUsesExcept(sum, sum.getDefiningOp());
  }
}

namespace {
class DenseRouter {
public:
  DenseRouter(func::FuncOp function, const Widths &widths)
      : b(function.getLoc(), function.getContext()), widths(widths),
        tokens(findTokens(function)) {}

  /// Whether `op` works on tokens inside an MLP.
  bool isMember(Operation *op) const {
    return widths.touches(op) && llvm::any_of(op->getResults(), [&](Value v) {
             return tokens.contains(v);
           });
  }
  void rewrite(Operation *op);
  void eraseReplaced();

private:
  RouteOp getRoute(Value tensor);
  Value gather(Value tensor);
  Value multiply(Operation *op, Product product);

  GenericBuilder b;
  const Widths &widths;
  Dimension tokens;
  SmallVector<RouteOp> routes;
  DenseMap<Value, Value> gathered;
  /// They stay until the end, since the dimensions name their results.
  SmallVector<std::pair<Operation *, Value>> replacements;
};
} // namespace

/// A route that gives every row of `tensor` to the one expert.
RouteOp DenseRouter::getRoute(Value tensor) {
  for (RouteOp route : routes)
    if (haveSameRows(route.getIds(), tensor))
      return route;
  Value ids =
      b.filled({b.size(tensor, 0), b.getIndexAttr(1)}, b.getI32IntegerAttr(0));
  return routes.emplace_back(RouteOp::create(b, ids, 1));
}

Value DenseRouter::gather(Value tensor) {
  Value &rows = gathered[tensor];
  if (rows)
    return rows;
  auto type = cast<RankedTensorType>(tensor.getType());
  Value sources = getRoute(tensor).getSources();
  if (type.getRank() == 2)
    return rows = GatherOp::create(b, tensor, sources, nullptr, 1);
  ReassociationIndices both{0, 1};
  Value column = tensor::ExpandShapeOp::create(
      b, type.clone({type.getDimSize(0), 1}), tensor, both);
  column = GatherOp::create(b, column, sources, nullptr, 1);
  return rows = tensor::CollapseShapeOp::create(b, column, both);
}

Value DenseRouter::multiply(Operation *op, Product product) {
  RouteOp route = getRoute(product.rows);
  auto type = cast<RankedTensorType>(product.weights.getType());
  Value stacked = tensor::ExpandShapeOp::create(
      b, type.clone({1, type.getDimSize(0), type.getDimSize(1)}),
      product.weights, ArrayRef<ReassociationIndices>{{0, 1}, {2}});
  Value result = ExpertMatmulOp::create(
      b, product.rows, stacked, route.getCounts(), nullptr, product.layout);
  if (!widths.contains(op->getResult(0)))
    result = CombineOp::create(b, result, route.getSlots(), nullptr);
  return getElementTypeOrSelf(result).isF32()
             ? result
             : b.convertAll(result, b.getF32Type());
}

void DenseRouter::rewrite(Operation *op) {
  b.setLoc(op->getLoc());
  b.setInsertionPoint(op);
  std::optional<Product> product = matchProduct(op);
  // What a gather cannot take is reported once the section is found.
  for (OpOperand &use : op->getOpOperands())
    if (Value tensor = use.get();
        tokens.contains(tensor) && !widths.contains(tensor) &&
        !getSplatValue(tensor) && isStageFloat(tensor) &&
        cast<ShapedType>(tensor.getType()).getRank() <= 2)
      use.set(gather(tensor));
  if (product)
    replacements.push_back({op, multiply(op, *matchProduct(op))});
}

void DenseRouter::eraseReplaced() {
  for (auto [op, result] : replacements) {
    op->getResult(0).replaceAllUsesWith(result);
    op->erase();
  }
}

void moe::routeDenseMLPs(func::FuncOp function, const Widths &widths,
                         ArrayRef<Section> sections) {
  DenseRouter router(function, widths);
  for (Operation *op : llvm::filter_to_vector(
           llvm::make_pointer_range(function.front()), [&](Operation *op) {
             return !isInSection(op, sections) && router.isMember(op);
           }))
    router.rewrite(op);
  router.eraseReplaced();
}
