// Follows dead rows from a tensor to what could show them.

#include "DeadRows.h"
#include "Matchers.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Views.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

/// Whether `op` makes each row of its results from that row of `use` alone.
static bool staysInItsRow(OpOperand &use) {
  if (Operation *op = use.getOwner(); isViewOp(op)) {
    std::optional<StridedView> view = resolveView(op->getResult(0));
    return view && view->keepsRows;
  }
  if (isa<JoinOp>(use.getOwner()))
    return true;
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

static bool readsOwnRow(MatmulStageOp op, OpOperand &use) {
  for (auto [input, map] :
       llvm::zip_equal(op.getInsMutable(), op.getIndexingMapsArray()))
    if (&input == &use)
      return map.getNumResults() > 0 &&
             map.getResult(0) ==
                 getAffineDimExpr(MatmulStageOp::Row, op.getContext());
  return !op.getSources() &&
         use.getOperandNumber() <= unsigned(bool(op.getSecondLhs()));
}

static bool skipsDeadRows(OpOperand &use, Value counts) {
  return TypeSwitch<Operation *, bool>(use.getOwner())
      .Case<ExpertMatmulOp, ZeroDeadRowsOp>([&](auto op) {
        return &use == &op.getRowsMutable() && op.getCounts() == counts;
      })
      .Case<CombineOp, RouteDotOp>([&](auto op) {
        auto route = op.getSlots().template getDefiningOp<RouteOp>();
        return &use == &op.getRowsMutable() && route &&
               route.getCounts() == counts;
      })
      .Case([&](MatmulStageOp op) {
        return op.getCounts() == counts && readsOwnRow(op, use);
      })
      .Case([&](AllToAllOp op) {
        auto other = counts.getDefiningOp<AllToAllOp>();
        return op.getBack() ? other && other.sharesLayoutWith(op)
                            : op.getCounts() == counts;
      })
      .Case([&](OuterProductOp op) {
        unsigned number = use.getOperandNumber();
        return op.getCounts() == counts && number < 2 &&
               !op.gathers(Side(number));
      })
      .Default([](Operation *op) { return isa<tensor::DimOp>(op); });
}

static bool showsDeadRows(OpOperand &first, Value counts) {
  llvm::SetVector<OpOperand *> uses;
  uses.insert(&first);
  for (size_t i = 0; i < uses.size(); ++i) {
    OpOperand &use = *uses[i];
    if (skipsDeadRows(use, counts))
      continue;
    if (!staysInItsRow(use))
      return true;
    uses.insert_range(llvm::make_pointer_range(use.getOwner()->getUses()));
  }
  return false;
}

bool moe::showsDeadRows(Value tensor, Value counts) {
  return llvm::any_of(tensor.getUses(), [&](OpOperand &use) {
    return ::showsDeadRows(use, counts);
  });
}

void moe::maskDeadRows(ExpertMatmulOp op) {
  auto uses = llvm::filter_to_vector(
      llvm::make_pointer_range(op->getUses()),
      [&](OpOperand *use) { return ::showsDeadRows(*use, op.getCounts()); });
  if (uses.empty())
    return;
  OpBuilder builder(op->getNextNode());
  Value masked =
      ZeroDeadRowsOp::create(builder, op.getLoc(), op, op.getCounts());
  for (OpOperand *use : uses)
    use->set(masked);
}

Value moe::findHidingCounts(Value value, ArrayRef<ExpertMatmulOp> products) {
  for (ExpertMatmulOp product : products)
    if (haveSameRows(value, product) &&
        !moe::showsDeadRows(value, product.getCounts()))
      return product.getCounts();
  return nullptr;
}

static constexpr StringLiteral needlessAttrName = "moe.needless";

Value moe::hideDeadRows(ImplicitLocOpBuilder &b, Value rows, Value counts) {
  auto op = ZeroDeadRowsOp::create(b, rows, counts);
  if (auto route = counts.getDefiningOp<RouteOp>();
      route && route.getSparsity() > 1)
    op->setAttr(needlessAttrName, b.getUnitAttr());
  return op;
}

void moe::dropNeedlessZeros(ZeroDeadRowsOp op) {
  if (!op->hasAttr(needlessAttrName))
    return;
  op.replaceAllUsesWith(op.getRows());
  op.erase();
}
