// A product's dead rows are zero, but a stage does not write them. Where they
// can be seen, a mask restores the zeros.

#include "Generics.h"
#include "MatmulStages.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

/// Whether `op` makes each row of its results from that row of `use` alone.
static bool staysInItsRow(OpOperand &use) {
  if (Operation *op = use.getOwner(); isViewOp(op)) {
    std::optional<StridedView> view = resolveView(op->getResult(0));
    return view && view->keepsRows;
  }
  auto op = dyn_cast<linalg::GenericOp>(use.getOwner());
  if (!op || !hasPlainBody(op) ||
      !cast<linalg::LinalgOp>(*op).hasOnlyProjectedPermutations())
    return false;
  ArrayRef<AffineExpr> axes = op.getMatchingIndexingMap(&use).getResults();
  return llvm::all_of(op.getDpsInitsMutable(), [&](OpOperand &init) {
    AffineMap map = op.getMatchingIndexingMap(&init);
    return !axes.empty() && isa<AffineDimExpr>(axes.front()) &&
           map.getNumResults() > 0 && map.getResult(0) == axes.front();
  });
}

static bool skipsDeadRows(OpOperand &use, Value counts) {
  if (auto matmul = dyn_cast<ExpertMatmulOp>(use.getOwner()))
    return &use == &matmul.getRowsMutable() && matmul.getCounts() == counts;
  if (auto combine = dyn_cast<CombineOp>(use.getOwner())) {
    auto route = combine.getSlots().getDefiningOp<RouteOp>();
    return &use == &combine.getRowsMutable() && route &&
           route.getCounts() == counts;
  }
  return isa<tensor::DimOp>(use.getOwner());
}

static bool showsDeadRows(ExpertMatmulOp op) {
  llvm::SetVector<Operation *> readers;
  readers.insert(op);
  for (size_t i = 0; i < readers.size(); ++i)
    for (OpOperand &use : readers[i]->getUses()) {
      if (skipsDeadRows(use, op.getCounts()))
        continue;
      if (!staysInItsRow(use))
        return true;
      readers.insert(use.getOwner());
    }
  return false;
}

/// As in the stage, a count that does not fit is an empty group.
static Value countLiveRows(GenericBuilder &b, ExpertMatmulOp op) {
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

void moe::maskDeadRows(ExpertMatmulOp op) {
  if (!showsDeadRows(op))
    return;
  auto uses = llvm::to_vector(llvm::make_pointer_range(op->getUses()));
  GenericBuilder b(op.getLoc(), op->getNextNode());
  Value live = countLiveRows(b, op);
  Type element = op.getType().getElementType();
  Value masked =
      b.map(b.sizes(op), element, {op.getResult(), live}, [&](ValueRange in) {
        Value isLive = b.less(b.toI32(b.position(0)), in[1]);
        return b.select(isLive, in[0], b.constant(b.getZeroAttr(element)));
      });
  for (OpOperand *use : uses)
    use->set(masked);
}
