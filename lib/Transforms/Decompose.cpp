// Rewrites a layer in primitives, and checks the indices that callers supply.

#include "Decompose.h"

#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

namespace moe {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// The scalar that each element of `tensor` is, if a parallel generic makes it.
static Value getYieldedElement(Value tensor) {
  auto generic = tensor.getDefiningOp<linalg::GenericOp>();
  if (!generic || generic.getNumResults() != 1 ||
      generic.getNumReductionLoops() != 0 ||
      !generic.getIndexingMapsArray().back().isIdentity())
    return nullptr;
  return generic.getBody()->getTerminator()->getOperand(0);
}

/// The bound that every element of `indices` was checked against, or null.
static Value getCheckedBound(Value indices) {
  Value element = getYieldedElement(indices);
  auto check = element ? element.getDefiningOp<CheckIndexOp>() : nullptr;
  return check ? check.getBound() : nullptr;
}

Value moe::getIdsBeforeDrops(Value ids) {
  Value element = getYieldedElement(ids);
  auto select = element ? element.getDefiningOp<arith::SelectOp>() : nullptr;
  if (!select || getConstantIntValue(select.getFalseValue()) != -1)
    return nullptr;
  auto generic = ids.getDefiningOp<linalg::GenericOp>();
  for (OpOperand *input : generic.getDpsInputOperands())
    if (generic.getMatchingBlockArgument(input) == select.getTrueValue())
      return input->get();
  return nullptr;
}

static bool areIdsInRange(Value ids, int64_t experts) {
  if (Value undropped = getIdsBeforeDrops(ids))
    return areIdsInRange(undropped, experts);
  if (auto slice = ids.getDefiningOp<tensor::ExtractSliceOp>())
    return areIdsInRange(slice.getSource(), experts);
  if (auto topK = ids.getDefiningOp<TopKOp>())
    return topK.getKeys().getType().getDimSize(1) <= experts;
  Value bound = getCheckedBound(ids);
  return bound && getConstantIntValue(bound).value_or(INT64_MAX) <= experts;
}

/// The tensor whose number of rows `size` is, or null.
static Value getMeasuredTensor(OpFoldResult size) {
  auto value = dyn_cast<Value>(size);
  auto dim = value ? value.getDefiningOp<tensor::DimOp>() : nullptr;
  return dim && dim.getConstantIndex() == 0 ? dim.getSource() : nullptr;
}

/// Whether `indices` are known to lie in [-1, the number of rows of `rows`).
static bool areRowsInRange(Value indices, Value rows) {
  if (auto route = indices.getDefiningOp<RouteOp>())
    return indices != route.getCounts() &&
           haveSameRows(rows, route.getSources());
  Value bound = getCheckedBound(indices);
  if (!bound)
    return false;
  if (std::optional<int64_t> constant = getConstantIntValue(bound))
    return *constant == cast<ShapedType>(rows.getType()).getDimSize(0);
  return haveSameRows(rows, getMeasuredTensor(bound)) ||
         haveSameRows(rows, bound);
}

static Value emitCheck(GenericBuilder &b, IndexKind kind, Value indices,
                       OpFoldResult bound, GenericBuilder::Sizes sizes) {
  Value limit = getValueOrCreateConstantIndexOp(b, b.getLoc(), bound);
  return b.map(sizes, b.getI32Type(), {indices}, [&](ValueRange in) {
    return CheckIndexOp::create(b, b.getI32Type(), kind, in[0], limit);
  });
}

Value moe::emitIdCheck(GenericBuilder &b, Value ids, int64_t experts,
                       GenericBuilder::Sizes sizes) {
  return emitCheck(b, IndexKind::Expert, ids, b.getIndexAttr(experts), sizes);
}

Value moe::emitMask(GenericBuilder &b, Value rows, Value mask, TypedAttr fill) {
  return b.map(b.sizes(rows), fill.getType(), {rows, mask}, [&](ValueRange in) {
    Value isUsed = b.isNonzero(in[1]);
    Value element = b.convert(in[0], fill.getType());
    return b.select(isUsed, element, b.constant(fill));
  });
}

static Value checkIds(GenericBuilder &b, Value ids, int64_t experts) {
  if (areIdsInRange(ids, experts))
    return ids;
  return emitIdCheck(b, ids, experts, b.sizes(ids));
}

static Value checkRows(GenericBuilder &b, Value indices, Value rows) {
  if (areRowsInRange(indices, rows))
    return indices;
  OpFoldResult bound = b.size(rows, 0);
  return emitCheck(b, IndexKind::Slot, indices, bound, b.sizes(indices));
}

static SmallVector<Value> expandDispatch(GenericBuilder &b, DispatchOp op) {
  auto route = RouteOp::create(b, checkIds(b, op.getIds(), op.getExperts()),
                               op.getExperts());
  Value rows =
      GatherOp::create(b, op.getX(), route.getSources(), op.getWeights(),
                       op.getIds().getType().getDimSize(1));
  return {rows, route.getCounts(), route.getSlots()};
}

/// Calls `rewrite` on each op of one kind, with a builder placed before it.
template <typename Op>
static void forEach(Operation *root,
                    function_ref<void(GenericBuilder &, Op)> rewrite) {
  root->walk([&](Op op) {
    GenericBuilder b(op.getLoc(), op);
    rewrite(b, op);
  });
}

static void replace(Operation *op, ValueRange results) {
  op->replaceAllUsesWith(results);
  op->erase();
}

void moe::removeGradientMarks(Operation *root) {
  root->walk([](Operation *op) {
    if (isa<DetachOp, FanOutOp>(op))
      replace(op, op->getOperands());
  });
}

void moe::removeSchedule(Operation *root) {
  root->walk([](Operation *op) {
    if (isScheduleOp(op))
      op->erase();
  });
}

static void simplifyExchange(GenericBuilder &b, AllToAllOp op) {
  if (op.getRanks() == 1)
    return replace(op, op->getOperands().take_front(op.getNumResults()));
  if (!op.getBack() || !op.getCounts())
    return;
  op.getResultCounts().replaceAllUsesWith(op.getCounts());
  // A backward pass may keep this exchange and not the one that went out.
  if (Value sent = findSentRows(op); sent && !op.getSize())
    op.getSizeMutable().assign(b.createOrFold<tensor::DimOp>(sent, 0));
}

void moe::decompose(Operation *root) {
  removeSchedule(root);
  // Upstream's expansion swaps the bounds.
  forEach<math::ClampFOp>(root, [](GenericBuilder &b, math::ClampFOp op) {
    Value raised = arith::MaximumFOp::create(b, op.getValue(), op.getMin());
    replace(op, {arith::MinimumFOp::create(b, raised, op.getMax())});
  });
  // Producers go first, since they decide which indices need a check.
  forEach<AllToAllOp>(root, simplifyExchange);
  root->walk([](Operation *op) {
    if (TypeSwitch<Operation *, bool>(op)
            .Case<AllReduceOp, FanOutOp>(
                [](auto op) { return op.getRanks() == 1; })
            .Default(false))
      replace(op, op->getOperands());
  });
  forEach<MaskOp>(root, [](GenericBuilder &b, MaskOp op) {
    TypedAttr zero = b.getZeroAttr(op.getType().getElementType());
    replace(op, emitMask(b, op.getX(), op.getMask(), zero));
  });
  forEach<RandomOp>(root, [](GenericBuilder &b, RandomOp op) {
    replace(op, expandRandom(b, op));
  });
  forEach<GateOp>(root, [](GenericBuilder &b, GateOp op) {
    replace(op, expandGate(b, op));
  });
  forEach<DispatchOp>(root, [](GenericBuilder &b, DispatchOp op) {
    replace(op, expandDispatch(b, op));
  });
  forEach<RouteOp>(root, [](GenericBuilder &b, RouteOp op) {
    op.getIdsMutable().assign(checkIds(b, op.getIds(), op.getExperts()));
  });
  forEach<GatherOp>(root, [](GenericBuilder &b, GatherOp op) {
    // There is one source for each route, so their number is their bound.
    op.getSourcesMutable().assign(
        checkRows(b, op.getSources(), op.getSources()));
  });
  forEach<CombineOp>(root, [](GenericBuilder &b, CombineOp op) {
    op.getSlotsMutable().assign(checkRows(b, op.getSlots(), op.getRows()));
  });
  forEach<RouteDotOp>(root, [](GenericBuilder &b, RouteDotOp op) {
    op.getSlotsMutable().assign(checkRows(b, op.getSlots(), op.getRows()));
  });
}

namespace {
struct Decompose : moe::impl::DecomposePassBase<Decompose> {
  void runOnOperation() final { decompose(getOperation()); }
};
} // namespace
