// Groups neighbouring ops that work on the same rows into one stage.

#include "RowOps.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Lanes.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Reductions.h"
#include "moe/Transforms/Rewrite.h"
#include "moe/Transforms/Views.h"

namespace moe {
#define GEN_PASS_DEF_FORMROWSTAGESPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// Bounds what a stage keeps for one row, on a thread's stack or in the 48 KB
/// of shared memory that every GPU gives a block.
static constexpr int64_t maxRowBytes = 40 << 10;

/// Whether `use`, in or by the row op `op`, reads only the row being computed.
static bool readsOwnRow(Operation *op, OpOperand &use) {
  std::optional<StridedView> view = resolveView(use.get());
  if (!view->keepsRows)
    return false;
  auto generic = dyn_cast<linalg::GenericOp>(op);
  if (!generic || cast<ShapedType>(use.get().getType()).getRank() == 0)
    return true;
  AffineMap result = generic.getIndexingMapsArray().back();
  if (result.getNumResults() == 0 || !isa<AffineDimExpr>(result.getResult(0)))
    return false;
  if (use.getOwner() == op)
    return generic.getMatchingIndexingMap(&use).getResult(0) ==
           result.getResult(0);
  auto extract = dyn_cast<tensor::ExtractOp>(use.getOwner());
  return extract &&
         isLoopIndex(extract.getIndices()[0], result.getDimPosition(0));
}

namespace {
/// The ops of the stage that is being gathered.
class OpenStage {
public:
  /// Whether `op` reads anything that the stage computes.
  bool feeds(Operation *op) const {
    return !allReads(op, [](OpOperand &) { return false; });
  }

  bool accepts(Operation *op) const {
    return members.empty() ||
           (getRows(op->getResult(0)) ==
                getRows(members.front()->getResult(0)) &&
            rowBytes <= maxRowBytes &&
            allReads(op, [&](OpOperand &use) { return readsOwnRow(op, use); }));
  }

  void add(Operation *op) {
    members.insert(op);
    for (Type type : op->getResultTypes())
      rowBytes +=
          int64_t(llvm::alignTo(getRowBytes(cast<RankedTensorType>(type)), 16));
  }

  /// Wraps the members in a `moe.row_stage`, at the place of the last one.
  void close();

private:
  bool computes(Value value) const {
    return members.contains(getViewRoot(value).getDefiningOp());
  }

  bool allReads(Operation *op, function_ref<bool(OpOperand &)> test) const {
    return !op->walk([&](Operation *inner) {
                for (OpOperand &use : inner->getOpOperands())
                  if (computes(use.get()) && !test(use))
                    return WalkResult::interrupt();
                return WalkResult::advance();
              }).wasInterrupted();
  }

  bool escapes(Value value) const {
    Block *block = value.getParentBlock();
    return llvm::any_of(value.getUsers(), [&](Operation *user) {
      return isViewOp(user)
                 ? escapes(user->getResult(0))
                 : !members.contains(block->findAncestorOpInBlock(*user));
    });
  }

  llvm::SetVector<Operation *> members;
  int64_t rowBytes = 0;
};
} // namespace

void OpenStage::close() {
  if (members.empty())
    return;
  // Views of members are needed on both sides of the stage's boundary.
  SmallVector<Operation *> ops;
  SmallVector<Value> results;
  Operation *last = members.back();
  for (Operation &op : llvm::make_range(members.front()->getIterator(),
                                        std::next(last->getIterator()))) {
    if (op.getNumResults() == 0 || !computes(op.getResult(0)))
      continue;
    ops.push_back(&op);
    if (members.contains(&op))
      llvm::copy_if(op.getResults(), std::back_inserter(results),
                    [&](Value result) {
                      // An unused result could be too large to keep per row.
                      return result.use_empty() || escapes(result);
                    });
  }

  OpBuilder builder(last->getNextNode());
  auto stage = RowStageOp::create(builder, last->getLoc(),
                                  ValueRange(results).getTypes());
  builder.createBlock(&stage.getRegion());
  IRMapping mapping;
  for (Operation *op : ops)
    builder.clone(*op, mapping);
  YieldOp::create(builder, last->getLoc(),
                  llvm::map_to_vector(results, [&](Value result) {
                    return mapping.lookup(result);
                  }));
  for (auto [result, replacement] :
       llvm::zip_equal(results, stage.getResults()))
    result.replaceAllUsesWith(replacement);
  for (Operation *op : llvm::reverse(ops)) {
    if (op->use_empty())
      op->erase();
    else
      op->moveAfter(stage);
  }
  *this = {};
}

namespace {
struct FormRowStagesPass : moe::impl::FormRowStagesPassBase<FormRowStagesPass> {
  /// Resolves sizes and deletes what is unused, but merges no kernel away.
  LogicalResult tidy(func::FuncOp function) {
    RewritePatternSet patterns(&getContext());
    populateResolveDimPatterns(patterns);
    return rewriteFully(function, std::move(patterns));
  }

  LogicalResult run(func::FuncOp function) {
    if (failed(tidy(function)) || failed(prepareRowOps(function)))
      return failure();
    function.walk(splitTokenReduction);
    // Again, for the scalars and views that splitting has left.
    if (failed(tidy(function)) || failed(prepareRowOps(function)) ||
        failed(tidy(function)))
      return failure();
    OpenStage stage;
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(function.front()))) {
      if (isa<linalg::GenericOp, TopKOp>(op)) {
        if (!stage.accepts(op))
          stage.close();
        stage.add(op);
      } else if (!isViewOp(op) && stage.feeds(op)) {
        stage.close();
      }
    }
    stage.close();
    return tidy(function);
  }

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal() && failed(run(function)))
        return signalPassFailure();
  }
};
} // namespace
