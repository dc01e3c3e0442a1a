// Traces row counts back to a function's arguments.

#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

namespace {
/// A size that is `times` / `divisor` of `source`: an index, or a tensor's
/// rows.
struct Step {
  Value source;
  int64_t times = 1, divisor = 1;
};
} // namespace

static int64_t getRowElements(RankedTensorType type) {
  return type.getRank() == 0
             ? 1
             : ShapedType::getNumElements(type.getShape().drop_front());
}

int64_t moe::getRowBytes(RankedTensorType type) {
  return getRowElements(type) *
         int64_t(llvm::divideCeil(type.getElementTypeBitWidth(), 8));
}

static bool hasStaticRowShape(Value tensor) {
  auto type = dyn_cast<RankedTensorType>(tensor.getType());
  return type && (type.getRank() == 0 ||
                  ShapedType::isStaticShape(type.getShape().drop_front()));
}

static Step traceIndex(Operation *op) {
  APInt constant;
  if (auto dim = dyn_cast<tensor::DimOp>(op))
    return dim.getConstantIndex() == 0 ? Step{dim.getSource()} : Step{};
  if (isa<arith::MulIOp>(op) &&
      matchPattern(op->getOperand(0), m_ConstantInt(&constant)))
    return {op->getOperand(1), constant.getSExtValue()};
  if (op->getNumOperands() != 2 ||
      !matchPattern(op->getOperand(1), m_ConstantInt(&constant)) ||
      !constant.isStrictlyPositive())
    return {};
  if (isa<arith::MulIOp>(op))
    return {op->getOperand(0), constant.getSExtValue()};
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp>(op))
    return {op->getOperand(0), 1, constant.getSExtValue()};
  return {};
}

Value moe::findSentRows(AllToAllOp op) {
  if (!op.getBack() || !op.getCounts())
    return op.getRows();
  if (op.getSize())
    return op.getSize();
  for (auto other : op->getBlock()->getOps<AllToAllOp>()) {
    if (other == op)
      break;
    if (!other.getBack() && other.sharesLayoutWith(op))
      return other.getRows();
  }
  return nullptr;
}

static Step traceTensor(OpResult result) {
  auto routes = [](TypedValue<RankedTensorType> ids) {
    return Step{ids, ids.getType().getDimSize(1)};
  };
  auto reshape = [&](auto op) {
    if (!hasStaticRowShape(op.getSrc()) ||
        getRowElements(op.getResultType()) == 0)
      return Step{};
    return Step{op.getSrc(), getRowElements(op.getSrcType()),
                getRowElements(op.getResultType())};
  };
  return TypeSwitch<Operation *, Step>(result.getOwner())
      .Case<GateOp, TopKOp, ExpertMatmulOp, DetachOp, JoinOp, ZeroDeadRowsOp,
            KeepBestOp, MaskOp, AllReduceOp, FanOutOp, tensor::CastOp>(
          [](Operation *op) { return Step{op->getOperand(0)}; })
      .Case([&](DispatchOp op) {
        return result == op.getRows() ? routes(op.getIds()) : Step{op.getIds()};
      })
      .Case([&](RouteOp op) {
        return result == op.getSources() ? routes(op.getIds())
                                         : Step{op.getIds()};
      })
      .Case([](RandomOp op) { return Step{op.getLike()}; })
      .Case([](GatherOp op) { return Step{op.getSources()}; })
      .Case<CombineOp, RouteDotOp>([](auto op) { return Step{op.getSlots()}; })
      .Case([](AllToAllOp op) {
        return Step{op.getRanks() == 1 ? op.getRows() : findSentRows(op)};
      })
      .Case([](MatmulStageOp op) {
        return op.getSources() ? Step{op.getSources()} : Step{op.getLhs()};
      })
      .Case([&](RowStageOp op) {
        return Step{op.getBody()->back().getOperand(result.getResultNumber())};
      })
      .Case<tensor::EmptyOp, tensor::SplatOp>(
          [](auto op) { return Step{op.getDynamicSizes().front()}; })
      .Case([](tensor::ExtractSliceOp op) {
        return op.getSizes().empty() ? Step{} : Step{op.getSizes().front()};
      })
      .Case<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(reshape)
      .Case([&](DestinationStyleOpInterface op) {
        return Step{op.getTiedOpOperand(result)->get()};
      })
      .Default([](Operation *op) {
        if (op->hasTrait<OpTrait::Elementwise>())
          for (Value operand : op->getOperands())
            if (isa<TensorType>(operand.getType()))
              return Step{operand};
        return Step{};
      });
}

/// In terms of the shortest argument that it is known to be a multiple of, and
/// the first of those, so that equal sizes have equal extents.
static Extent getArgumentExtent(BlockArgument argument) {
  Extent extent{.argument = argument.getArgNumber()};
  SmallVector<ExtentPair> pairs =
      getEqualExtents(cast<func::FuncOp>(argument.getOwner()->getParentOp()));
  auto isKnown = [&](Extent size) {
    return size.times > 0 &&
           (size.isReceived() ||
            uint64_t(size.argument) < argument.getOwner()->getNumArguments());
  };
  for (bool changed = true; std::exchange(changed, false);)
    for (auto [unit, multiple] : pairs) {
      if (std::pair(unit.times, multiple.argument) <
          std::pair(multiple.times, unit.argument))
        std::swap(unit, multiple);
      if (int64_t times; !extent.isReceived() &&
                         multiple == Extent{.argument = extent.argument} &&
                         isKnown(unit) && unit.argument != extent.argument &&
                         !llvm::MulOverflow(extent.times, unit.times, times)) {
        extent = {unit.argument, times};
        changed = true;
      }
    }
  return extent;
}

/// The extent that `value` has with no op to look through.
static std::optional<Extent> getOwnExtent(Value value) {
  if (APInt constant; value.getType().isIndex() &&
                      matchPattern(value, m_ConstantInt(&constant)))
    return Extent{.times = constant.getSExtValue()};
  if (value.getDefiningOp<ReceiveBoundOp>())
    return Extent{.argument = Extent::receiveBound};
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!type)
    return std::nullopt;
  if (type.getRank() == 0)
    return Extent{};
  if (!type.isDynamicDim(0))
    return Extent{.times = type.getDimSize(0)};
  if (auto exchange = value.getDefiningOp<AllToAllOp>();
      exchange && !exchange.getBack() && exchange.getRanks() > 1)
    return Extent{.argument = Extent::receiveBound};
  auto argument = dyn_cast<BlockArgument>(value);
  if (argument && argument.getOwner()->isEntryBlock() &&
      isa<func::FuncOp>(argument.getOwner()->getParentOp()))
    return getArgumentExtent(argument);
  return std::nullopt;
}

std::optional<Extent> moe::getRows(Value tensor) {
  SmallVector<Step> steps;
  std::optional<Extent> extent;
  for (Value value = tensor; !(extent = getOwnExtent(value));) {
    auto result = dyn_cast<OpResult>(value);
    bool isIndex = value.getType().isIndex();
    if (!result || (!isIndex && !hasStaticRowShape(value)))
      return std::nullopt;
    steps.push_back(isIndex ? traceIndex(result.getOwner())
                            : traceTensor(result));
    if (!(value = steps.back().source))
      return std::nullopt;
  }
  for (const Step &step : llvm::reverse(steps)) {
    if (llvm::MulOverflow(extent->times, step.times, extent->times) ||
        extent->times % step.divisor != 0)
      return std::nullopt;
    extent->times /= step.divisor;
  }
  return extent->times < 0 ? std::nullopt : extent;
}

static LogicalResult resolveDim(tensor::DimOp op, PatternRewriter &rewriter) {
  auto function = op->getParentOfType<func::FuncOp>();
  if (!function || op.getConstantIndex() != 0 ||
      isa<BlockArgument>(op.getSource()))
    return rewriter.notifyMatchFailure(op, "not an intermediate's row count");
  std::optional<Extent> rows = getRows(op.getSource());
  if (!rows)
    return rewriter.notifyMatchFailure(op, "the row count is unknown");
  Location loc = op.getLoc();
  Value size = arith::ConstantIndexOp::create(rewriter, loc, rows->times);
  if (!rows->isStatic()) {
    Value unit =
        rows->isReceived()
            ? Value(ReceiveBoundOp::create(rewriter, loc))
            : tensor::DimOp::create(rewriter, loc,
                                    function.getArgument(rows->argument), 0);
    size = rewriter.createOrFold<arith::MulIOp>(loc, unit, size);
  }
  rewriter.replaceOp(op, size);
  return success();
}

void moe::populateResolveDimPatterns(RewritePatternSet &patterns) {
  // Before upstream's patterns, which would take one op at a time.
  patterns.add(resolveDim, /*benefit=*/2);
}
