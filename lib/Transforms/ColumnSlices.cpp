// Moves slices of a product's columns to its weights. A concatenated or
// interleaved gate and up projection so becomes two products of strided views.

#include "Matchers.h"
#include "MatmulStages.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

/// Whether `op` takes whole rows of a matrix, and static columns.
static bool isColumnSlice(Operation *op) {
  auto slice = dyn_cast<tensor::ExtractSliceOp>(op);
  if (!slice || slice.getSourceType().getRank() != 2 ||
      slice.getType().getRank() != 2 || slice.getType().getDimSize(1) <= 0)
    return false;
  std::optional<StridedView> view = resolveView(slice);
  return view && view->keepsRows;
}

/// Slicing repeats the producer, so it pays only if nothing needs all of it.
static bool isOnlySliced(Value tensor) {
  return llvm::all_of(tensor.getUsers(), isColumnSlice);
}

/// Applies the columns of `slice` to each axis that `map` takes from `column`.
static Value sliceOperand(OpBuilder &b, tensor::ExtractSliceOp slice,
                          Value operand, AffineMap map, unsigned column) {
  if (!map.isFunctionOfDim(column))
    return operand;
  Location loc = slice.getLoc();
  SmallVector<OpFoldResult> sizes = tensor::getMixedSizes(b, loc, operand);
  SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(sizes.size(), b.getIndexAttr(1));
  unsigned axis = *map.getResultPosition(b.getAffineDimExpr(column));
  offsets[axis] = slice.getMixedOffsets()[1];
  sizes[axis] = slice.getMixedSizes()[1];
  strides[axis] = slice.getMixedStrides()[1];
  return tensor::ExtractSliceOp::create(b, loc, operand, offsets, sizes,
                                        strides);
}

/// Replaces every slice of the same columns, or the slices would double at each
/// op with two users. Their types may know more or less of the row count.
static void replaceSlice(PatternRewriter &rewriter,
                         tensor::ExtractSliceOp slice, Value sliced) {
  auto columns = [](Operation *op) {
    auto user = cast<tensor::ExtractSliceOp>(op);
    return std::tuple(user.getStaticOffsets()[1], user.getStaticSizes()[1],
                      user.getStaticStrides()[1]);
  };
  auto taken = columns(slice);
  for (Operation *user : llvm::to_vector(slice.getSource().getUsers()))
    if (columns(user) == taken)
      rewriter.replaceOp(
          user, rewriter.createOrFold<tensor::CastOp>(
                    user->getLoc(), user->getResultTypes()[0], sliced));
}

/// A reshape to [R, N, 2] and a slice of that, say, is one slice of the
/// columns.
static LogicalResult sliceRootDirectly(tensor::ExtractSliceOp slice,
                                       PatternRewriter &rewriter) {
  std::optional<StridedView> view = resolveView(slice);
  if (!view || !view->keepsRows || slice.getType().getRank() != 2 ||
      view->root == slice.getSource() || !view->root.getDefiningOp() ||
      cast<ShapedType>(view->root.getType()).getRank() != 2)
    return rewriter.notifyMatchFailure(slice,
                                       "not columns of a computed matrix");
  auto index = [&](int64_t n) -> OpFoldResult {
    return rewriter.getIndexAttr(n);
  };
  OpFoldResult rows =
      tensor::getMixedSize(rewriter, slice.getLoc(), view->root, 0);
  Value direct = tensor::ExtractSliceOp::create(
      rewriter, slice.getLoc(), view->root,
      ArrayRef{index(0), index(view->offset)},
      ArrayRef{rows, index(slice.getType().getDimSize(1))},
      ArrayRef{index(1), index(view->strides[1])});
  rewriter.replaceOp(slice, rewriter.createOrFold<tensor::CastOp>(
                                slice.getLoc(), slice.getType(), direct));
  return success();
}

static LogicalResult sliceProduct(tensor::ExtractSliceOp slice,
                                  PatternRewriter &rewriter) {
  auto op = slice.getSource().getDefiningOp<MatmulStageOp>();
  if (!op || !op.hasPlainResult() || !isOnlySliced(op.getResult(0)) ||
      !op.getOps<PositionOp>().empty())
    return rewriter.notifyMatchFailure(slice, "not of a sliced product");
  rewriter.setInsertionPointAfter(op);
  StageOperands operands(op);
  unsigned rank = op.getWeightsType().getRank();
  for (Value &weights : operands.weights)
    weights = sliceOperand(rewriter, slice, weights,
                           rewriter.getMultiDimIdentityMap(rank),
                           getWidthAxis(op.getLayout(), rank));
  for (auto [input, map] : llvm::zip_equal(operands.ins, operands.maps))
    input = sliceOperand(rewriter, slice, input, map, MatmulStageOp::Column);
  Type type = slice.getSourceType().clone(
      {slice.getSourceType().getDimSize(0), slice.getType().getDimSize(1)});
  replaceSlice(rewriter, slice, operands.copy(rewriter, op, type).getResult(0));
  return success();
}

static LogicalResult sliceElementwise(tensor::ExtractSliceOp slice,
                                      PatternRewriter &rewriter) {
  auto op = slice.getSource().getDefiningOp<linalg::GenericOp>();
  if (!op || op.getNumResults() != 1 || !isOnlySliced(op.getResult(0)) ||
      !op.isAllParallelLoops() || !hasPlainBody(op) ||
      !cast<linalg::LinalgOp>(*op).hasOnlyProjectedPermutations() ||
      !op.getIndexingMapsArray().back().isIdentity())
    return rewriter.notifyMatchFailure(slice, "not of a sliced elementwise op");
  rewriter.setInsertionPointAfter(op);
  SmallVector<Value> operands;
  for (OpOperand &operand : op->getOpOperands())
    operands.push_back(sliceOperand(rewriter, slice, operand.get(),
                                    op.getMatchingIndexingMap(&operand), 1));
  Operation *sliced =
      clone(rewriter, op.getOperation(), operands.back().getType(), operands);
  replaceSlice(rewriter, slice, sliced->getResult(0));
  return success();
}

void moe::populateDirectSlicePatterns(RewritePatternSet &patterns) {
  patterns.add(sliceRootDirectly);
}

void moe::populateColumnSlicePatterns(RewritePatternSet &patterns) {
  populateDirectSlicePatterns(patterns);
  patterns.add(sliceProduct);
  patterns.add(sliceElementwise);
}
