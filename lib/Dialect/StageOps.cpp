// Verifiers of the stages.

#include "Shapes.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace moe;

static LogicalResult verifyYield(Operation *stage, TypeRange expected) {
  Block &block = stage->getRegion(0).front();
  auto yield = block.empty() ? nullptr : dyn_cast<YieldOp>(block.back());
  if (!yield || !llvm::equal(yield.getOperandTypes(), expected))
    return stage->emitOpError("expects its region to yield ") << expected;
  return success();
}

static LogicalResult verifyProducts(MatmulStageOp op) {
  size_t products = op.getWeights().size();
  if (products < 1 || products > 2 ||
      !llvm::all_equal(op.getWeights().getTypes()))
    return op.emitOpError("expects one or two weights of one type, but got ")
           << op.getWeights().getTypes();
  Value weights = op.getWeights().front();
  unsigned rank = op.getCounts() ? 3 : 2;
  if (!expectRank(op.getLoc(), "weights", weights, rank) ||
      failed(expectRange(op.getLoc(), "k",
                         Builder(op).getI64IntegerAttr(op.getK()), INT32_MAX)))
    return failure();
  if (op.getCounts() &&
      failed(expectSame(op, "experts", {"weights", weights, 0},
                        {"groups", op.getCounts(), 0})))
    return failure();
  if (op.getSources() && !op.getCounts())
    return op.emitOpError("has 'gather' but no 'groups'");
  if (Value second = op.getSecondLhs();
      second && (products != 2 || op.getSources() ||
                 second.getType() != op.getLhs().getType()))
    return op.emitOpError("expects 'plus' to come with two weights, no "
                          "'gather' and the type ")
           << op.getLhs().getType();
  return expectSame(op, "input features", {"lhs", op.getLhs(), 1},
                    {"weights", weights, getDepthAxis(op.getLayout(), rank)});
}

int64_t MatmulStageOp::getWidth() {
  RankedTensorType type = getWeightsType();
  return type.getDimSize(getWidthAxis(getLayout(), type.getRank()));
}

SmallVector<MatmulStageOp::Output> MatmulStageOp::getOutputs() {
  SmallVector<Output> outputs;
  unsigned values = 0;
  for (Value result : getResults()) {
    auto tensor = cast<TypedValue<RankedTensorType>>(result);
    int64_t width = tensor.getType().getDimSize(1);
    Output::Kind kind = width == getWidth()  ? Output::Whole
                        : width > getWidth() ? Output::Pair
                                             : Output::RowSums;
    outputs.push_back({tensor, kind, values});
    values += outputs.back().countValues();
  }
  return outputs;
}

bool MatmulStageOp::hasPlainResult() {
  return getNumResults() == 1 && getOutputs().front().kind == Output::Whole;
}

static LogicalResult verifyResults(MatmulStageOp op) {
  using Output = MatmulStageOp::Output;
  if (op.getNumResults() == 0)
    return op.emitOpError("expects a result");
  if (op.getZeroDeadRows() && !op.getCounts())
    return op.emitOpError("has 'zero_dead_rows' but no 'groups'");
  NamedSize rows = op.getSources() ? NamedSize("gather", op.getSources(), 0)
                                   : NamedSize("lhs", op.getLhs(), 0);
  int64_t columns = op.getWidth();
  int64_t sums = llvm::divideCeilSigned(columns, MatmulStageOp::summedColumns);
  SmallVector<Type> yielded;
  for (const Output &output : op.getOutputs()) {
    RankedTensorType type = output.tensor.getType();
    int64_t width = type.getDimSize(1);
    if (failed(expectSame(op, "rows", rows, {"result", output.tensor, 0})))
      return failure();
    if (width != columns && width - columns != columns &&
        (width != sums || !type.getElementType().isF32()))
      return op.emitOpError("expects a result of ")
             << columns << " columns, twice as many, or " << sums
             << " f32 row sums, but got " << type;
    if (output.kind == Output::RowSums && op.getBatchInvariant())
      return op.emitOpError("cannot sum rows and be 'batch_invariant'");
    yielded.append(output.countValues(), type.getElementType());
  }
  return verifyYield(op, yielded);
}

static LogicalResult verifyInput(MatmulStageOp op, Value input, AffineMap map) {
  auto type = cast<RankedTensorType>(input.getType());
  if (map.getNumDims() != MatmulStageOp::NumAxes ||
      map.getNumResults() != type.getRank() ||
      !map.isProjectedPermutation(/*allowZeroInResults=*/true))
    return op.emitOpError("cannot index ")
           << type << " by " << AffineMapAttr::get(map);
  if (!op.getSources() && (map.isFunctionOfDim(MatmulStageOp::Token) ||
                           map.isFunctionOfDim(MatmulStageOp::Choice)))
    return op.emitOpError("indexes by token or choice, but has no 'gather'");
  return success();
}

LogicalResult MatmulStageOp::verify() {
  if (failed(verifyProducts(*this)))
    return failure();
  SmallVector<AffineMap> maps = getIndexingMapsArray();
  if (maps.size() != getIns().size())
    return emitOpError("expects one map for each of ")
           << getIns().size() << " inputs, but got " << maps.size();
  SmallVector<Type> arguments(countSums(), Float32Type::get(getContext()));
  for (auto [input, map] : llvm::zip_equal(getIns(), maps)) {
    if (failed(verifyInput(*this, input, map)))
      return failure();
    arguments.push_back(getElementTypeOrSelf(input));
  }
  if (!llvm::equal(getBody()->getArgumentTypes(), arguments))
    return emitOpError("expects its region to take ") << TypeRange(arguments);
  return verifyResults(*this);
}

LogicalResult RowStageOp::verify() {
  return verifyYield(*this, getResultTypes());
}
