// A product's dead rows are zero, but a stage does not write them. Where they
// can be seen, a mask restores the zeros.

#include "Expansions.h"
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

void moe::maskDeadRows(ExpertMatmulOp op) {
  if (!showsDeadRows(op))
    return;
  auto uses = llvm::to_vector(llvm::make_pointer_range(op->getUses()));
  GenericBuilder b(op.getLoc(), op->getNextNode());
  Value masked = expand(b, ZeroDeadRowsOp::create(b, op, op.getCounts()));
  for (OpOperand *use : uses)
    use->set(masked);
}
