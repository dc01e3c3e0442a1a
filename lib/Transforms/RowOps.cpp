// Leaves a function with only ops that kernels can be generated for.

#include "RowOps.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Lanes.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include "mlir/Dialect/Tensor/Utils/Utils.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace moe;

/// The most elements in a static tensor, or in a row of a dynamic one.
static constexpr int64_t maxElements = int64_t(1) << 40;

static void dissolve(RowStageOp stage) {
  Operation *yield = stage.getBody()->getTerminator();
  stage->replaceAllUsesWith(yield->getOperands());
  yield->erase();
  stage->getBlock()->getOperations().splice(stage->getIterator(),
                                            stage.getBody()->getOperations());
  stage->erase();
}

static bool isScalarOp(Operation *op) {
  return op && op->getNumRegions() == 0 &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>) &&
         (isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) ||
          isa<tensor::DimOp, tensor::ExtractOp, CheckIndexOp, ReceiveBoundOp,
              RoundedOp>(op));
}

void moe::sinkScalars(linalg::GenericOp op) {
  for (OpOperand *input : op.getDpsInputOperands())
    if (op.isScalar(input))
      op.getMatchingBlockArgument(input).replaceAllUsesWith(input->get());
  OpBuilder builder(op.getContext());
  for (bool changed = true; std::exchange(changed, false);) {
    SetVector<Value> captured;
    getUsedValuesDefinedAbove(op.getRegion(), captured);
    for (Value value : captured) {
      Operation *producer = value.getDefiningOp();
      if (!isScalarOp(producer) || matchPattern(value, m_Constant()))
        continue;
      builder.setInsertionPointToStart(op.getBody());
      unsigned number = cast<OpResult>(value).getResultNumber();
      replaceAllUsesInRegionWith(
          value, builder.clone(*producer)->getResult(number), op.getRegion());
      changed = true;
    }
  }
}

static void copyOperand(OpOperand &use) {
  ImplicitLocOpBuilder b(use.getOwner()->getLoc(), use.getOwner());
  auto type = cast<RankedTensorType>(use.get().getType());
  Value init = tensor::EmptyOp::create(
      b, type, tensor::createDynamicDimValues(b, b.getLoc(), use.get()));
  auto copy = linalg::GenericOp::create(
      b, type, use.get(), init,
      SmallVector(2, b.getMultiDimIdentityMap(type.getRank())),
      SmallVector(type.getRank(), utils::IteratorType::parallel),
      [](OpBuilder &b, Location loc, ValueRange in) {
        linalg::YieldOp::create(b, loc, in[0]);
      });
  use.set(copy.getResult(0));
}

static bool isComputed(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  return op && (isStage(op) || isa<linalg::GenericOp, TopKOp>(op));
}

/// Whether a kernel can stream along the last axis of `tensor` in memory. Two
/// interleaved matrices are the one exception that matmul kernels know.
static bool isStreamable(Value tensor, int64_t mostStride = 1) {
  std::optional<StridedView> view = resolveView(tensor);
  return !getSplatValue(tensor) && view && view->strides.back() >= 1 &&
         view->strides.back() <= mostStride;
}

/// Whether a tensor has memory of its own, with no gaps.
static bool isOneRun(Value tensor) {
  auto type = dyn_cast<ShapedType>(tensor.getType());
  return isComputed(tensor) ||
         (isa<BlockArgument>(tensor) && type && type.hasStaticShape());
}

static void insertCopies(Operation *op) {
  auto copyUnless = [](bool fits, OpOperand &use) {
    if (!fits && resolveView(use.get()))
      copyOperand(use);
  };
  if (isViewOp(op)) {
    copyUnless(resolveView(op->getResult(0)).has_value(), op->getOpOperand(0));
  } else if (auto matmul = dyn_cast<MatmulStageOp>(op)) {
    copyUnless(isStreamable(matmul.getLhs()), matmul.getLhsMutable());
    for (OpOperand &second : matmul.getSecondLhsMutable())
      copyUnless(isStreamable(second.get()), second);
    int64_t mostStride = matmul.getLayout() == Layout::InOut ? 2 : 1;
    for (OpOperand &weights : matmul.getWeightsMutable())
      // Their strides must be constant, which a dynamic argument's are not.
      copyUnless(isStreamable(weights.get(), mostStride) &&
                     cast<ShapedType>(getViewRoot(weights.get()).getType())
                         .hasStaticShape(),
                 weights);
  } else if (auto outer = dyn_cast<OuterProductOp>(op)) {
    copyUnless(isStreamable(outer.getLhs()), outer.getLhsMutable());
    copyUnless(isStreamable(outer.getRhs()), outer.getRhsMutable());
    for (OpOperand &onto : outer.getOntoMutable())
      copyUnless(isStreamable(onto.get()), onto);
  } else if (isCollective(op)) {
    for (OpOperand &use : op->getOpOperands())
      copyUnless(isOneRun(use.get()), use);
  } else if (isa<func::ReturnOp>(op)) {
    // A stage writes each result straight to the caller's memory.
    llvm::SmallPtrSet<Value, 4> seen;
    for (OpOperand &use : op->getOpOperands())
      copyUnless(isComputed(use.get()) && seen.insert(use.get()).second, use);
  }
}

static LogicalResult checkTensor(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  auto fail = [&] {
    return emitError(value.getLoc(), "cannot compile a value of type ")
           << value.getType() << ": ";
  };
  if (!type || type.getEncoding())
    return fail() << "expected a ranked, dense tensor";
  Type element = type.getElementType();
  if (!isa<Float32Type, BFloat16Type, Float16Type, Float64Type>(element) &&
      !llvm::any_of(ArrayRef{1, 8, 16, 32, 64},
                    [&](int bits) { return element.isSignlessInteger(bits); }))
    return fail() << "the element type is not supported";
  int64_t elements = 1;
  for (auto [axis, size] : llvm::enumerate(type.getShape())) {
    if (axis > 0 && size <= 0)
      return fail() << "only the first size may be dynamic or zero";
    if (size > (int64_t(1) << 30) && axis > 0)
      return fail() << "a size is above 2^30";
    if (size > 0 &&
        (llvm::MulOverflow(elements, size, elements) || elements > maxElements))
      return fail() << "it has more than 2^40 elements";
  }
  std::optional<Extent> rows = getRows(value);
  if (!rows || rows->times > INT32_MAX)
    return fail() << "its first size must be a constant or a multiple of an "
                     "argument's first size, below 2^31";
  if (!resolveView(value))
    return fail() << "a slice needs constant offsets and strides, and all the "
                     "rows of a dynamic tensor";
  return success();
}

static LogicalResult checkBody(Operation *owner) {
  auto isInputOrConstant = [&](Value value) {
    return owner->isAncestor(value.getParentRegion()->getParentOp()) ||
           isa<TensorType>(value.getType()) ||
           matchPattern(value, m_Constant());
  };
  WalkResult result = owner->getRegion(0).walk([&](Operation *op) {
    bool isControl =
        isa<linalg::IndexOp, PositionOp, scf::IfOp, scf::ForOp>(op);
    auto dim = dyn_cast<tensor::DimOp>(op);
    if ((isScalarOp(op) || isControl ||
         op->hasTrait<OpTrait::IsTerminator>()) &&
        (!dim || dim.getConstantIndex()) &&
        llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>) &&
        llvm::all_of(op->getOperands(), isInputOrConstant))
      return WalkResult::advance();
    op->emitOpError("cannot be compiled inside a kernel's body");
    return WalkResult::interrupt();
  });
  return failure(result.wasInterrupted());
}

static LogicalResult checkGeneric(linalg::GenericOp op) {
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  for (AffineMap map : maps)
    if (!map.isProjectedPermutation(/*allowZeroInResults=*/true))
      return op.emitOpError("cannot be compiled with the indexing map ")
             << AffineMapAttr::get(map) << ", which is not a projection";
  SmallVector<unsigned> parallel;
  op.getParallelDims(parallel);
  if (op.getNumResults() == 0)
    return op.emitOpError("cannot be compiled without tensor results");
  auto isWrittenOnce = [&](OpOperand &init) {
    AffineMap map = op.getMatchingIndexingMap(&init);
    size_t loops = 0;
    for (auto [expr, size] :
         llvm::zip_equal(map.getResults(), op.getShape(&init))) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      if (loop ? !llvm::is_contained(parallel, loop.getPosition()) : size != 1)
        return false;
      loops += bool(loop);
    }
    return map == maps.back() && loops == parallel.size();
  };
  if (!llvm::all_of(op.getDpsInitsMutable(), isWrittenOnce))
    return op.emitOpError("cannot be compiled unless all its results have "
                          "one indexing map, of just the parallel loops");
  return checkBody(op);
}

template <typename Stage>
static LogicalResult checkGather(Stage op) {
  if (!op.getSources())
    return success();
  auto route = op.getSources().template getDefiningOp<RouteOp>();
  if (!route || route.getCounts() != op.getCounts())
    return op->emitOpError("needs 'groups' and 'gather' from one moe.route");
  return success();
}

static LogicalResult checkCollective(Operation *op) {
  auto exchange = dyn_cast<AllToAllOp>(op);
  if (exchange && !findSentRows(exchange))
    return op->emitOpError(
        "needs a 'size', as no rows went out with its counts");
  int64_t span = exchange ? exchange.getRanks() * exchange.getStride()
                          : cast<AllReduceOp>(op).getRanks();
  int64_t ranks = getGrid(op->getParentOfType<ModuleOp>()).countRanks();
  if (span > MoEDialect::maxRanks)
    return op->emitOpError("spans ")
           << span << " ranks, but the limit is " << MoEDialect::maxRanks;
  if (ranks % span != 0)
    return op->emitOpError("spans ")
           << span << " ranks, which does not divide the module's " << ranks;
  return success();
}

static LogicalResult checkOp(Operation *op) {
  if (isScalarOp(op) || isa<func::ReturnOp>(op))
    return success();
  if (isCollective(op) && failed(checkCollective(op)))
    return failure();
  if (op->getNumResults() == 0 ||
      !(isComputed(op->getResult(0)) || isViewOp(op) ||
        getSplatValue(op->getResult(0)) ||
        matchPattern(op, m_Constant<DenseElementsAttr>(nullptr))))
    return op->emitOpError("cannot be compiled: no kernel is generated for it");
  for (Value result : op->getResults())
    if (failed(checkTensor(result)))
      return failure();
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return checkGeneric(generic);
  if (auto outer = dyn_cast<OuterProductOp>(op))
    return checkGather(outer);
  auto matmul = dyn_cast<MatmulStageOp>(op);
  if (!matmul)
    return success();
  if (!canVectorize(matmul))
    return op->emitOpError("needs an epilogue that treats all columns alike");
  return success(succeeded(checkGather(matmul)) && succeeded(checkBody(op)));
}

LogicalResult moe::prepareRowOps(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitOpError("cannot be compiled with several blocks");
  Block &body = function.front();
  function.walk(dissolve);
  for (auto generic : body.getOps<linalg::GenericOp>())
    sinkScalars(generic);
  for (Value argument : body.getArguments())
    if (failed(checkTensor(argument)))
      return failure();
  for (Operation &op : body) {
    insertCopies(&op);
    if (failed(checkOp(&op)))
      return failure();
  }
  for (Value result : body.back().getOperands())
    if (failed(checkTensor(result)))
      return failure();
  return success();
}
