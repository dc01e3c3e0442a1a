// Folds slices and reshapes into strides.

#include "moe/Transforms/Views.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

bool moe::isViewOp(Operation *op) {
  return isa_and_nonnull<tensor::ExtractSliceOp, tensor::ExpandShapeOp,
                         tensor::CollapseShapeOp, tensor::CastOp>(op);
}

Value moe::getViewRoot(Value tensor) {
  while (isViewOp(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

/// Dense strides for `shape`, whose first size does not matter.
static SmallVector<int64_t> getDenseStrides(ArrayRef<int64_t> shape,
                                            int64_t innermost) {
  SmallVector<int64_t> strides(shape.size(), innermost);
  for (size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

static LogicalResult apply(tensor::ExtractSliceOp op, StridedView &view) {
  ArrayRef<int64_t> offsets = op.getStaticOffsets(),
                    steps = op.getStaticStrides();
  if (!ShapedType::isStaticShape(offsets) || !ShapedType::isStaticShape(steps))
    return failure();
  llvm::SmallBitVector dropped = op.getDroppedDims();
  bool keepsRows = offsets.empty() ||
                   (offsets[0] == 0 && steps[0] == 1 && !dropped.test(0) &&
                    getRows(op) == getRows(op.getSource()));
  // Nothing would keep part of a dynamic size in bounds.
  if (!keepsRows &&
      !(op.getSourceType().hasStaticShape() && op.getType().hasStaticShape()))
    return failure();
  SmallVector<int64_t> strides;
  for (auto [axis, stride] : llvm::enumerate(view.strides)) {
    view.offset += offsets[axis] * stride;
    if (!dropped.test(axis))
      strides.push_back(steps[axis] * stride);
  }
  view.strides = strides;
  view.keepsRows &= keepsRows;
  return success();
}

static LogicalResult apply(tensor::ExpandShapeOp op, StridedView &view) {
  ArrayRef<int64_t> shape = op.getResultType().getShape();
  SmallVector<int64_t> strides;
  for (auto [group, stride] :
       llvm::zip_equal(op.getReassociationIndices(), view.strides))
    strides.append(
        getDenseStrides(shape.slice(group.front(), group.size()), stride));
  strides.resize(shape.size(), 1); // From rank 0.
  view.strides = strides;
  view.keepsRows &= getRows(op) == getRows(op.getSrc());
  return success();
}

static LogicalResult apply(tensor::CollapseShapeOp op, StridedView &view) {
  ArrayRef<int64_t> shape = op.getSrcType().getShape();
  SmallVector<int64_t> strides;
  for (ReassociationIndices group : op.getReassociationIndices()) {
    int64_t first = group.front();
    llvm::erase_if(group, [&](int64_t axis) { return shape[axis] == 1; });
    for (auto [outer, inner] :
         llvm::zip(group, llvm::drop_begin(group, !group.empty())))
      if (view.strides[outer] != view.strides[inner] * shape[inner])
        return failure();
    strides.push_back(view.strides[group.empty() ? first : group.back()]);
  }
  view.strides = strides;
  view.keepsRows &= getRows(op) == getRows(op.getSrc());
  return success();
}

std::optional<StridedView> moe::resolveView(Value tensor) {
  auto type = dyn_cast<RankedTensorType>(tensor.getType());
  if (!type || !getRows(tensor) ||
      (type.getRank() > 0 &&
       !ShapedType::isStaticShape(type.getShape().drop_front())))
    return std::nullopt;
  Operation *op = tensor.getDefiningOp();
  if (!isViewOp(op))
    return StridedView{tensor, 0, getDenseStrides(type.getShape(), 1)};

  std::optional<StridedView> view = resolveView(op->getOperand(0));
  if (!view || failed(TypeSwitch<Operation *, LogicalResult>(op)
                          .Case<tensor::ExtractSliceOp, tensor::ExpandShapeOp,
                                tensor::CollapseShapeOp>(
                              [&](auto step) { return apply(step, *view); })
                          .Default(success())))
    return std::nullopt;
  // The caller chooses the distance between a dynamic argument's rows.
  if (!view->keepsRows && isa<BlockArgument>(view->root) &&
      !cast<ShapedType>(view->root.getType()).hasStaticShape())
    return std::nullopt;
  return view;
}

TypedAttr moe::getSplatValue(Value tensor) {
  Value root = getViewRoot(tensor);
  Type element = getElementTypeOrSelf(root);
  if (root.getDefiningOp<tensor::EmptyOp>())
    return Builder(root.getContext()).getZeroAttr(element);
  if (SplatElementsAttr splat; matchPattern(root, m_Constant(&splat)))
    return dyn_cast<TypedAttr>(splat.getSplatValue<Attribute>());
  TypedAttr value;
  Operation *op = root.getDefiningOp();
  if (isa_and_nonnull<linalg::FillOp, tensor::SplatOp>(op) &&
      matchPattern(op->getOperand(0), m_Constant(&value)) &&
      value.getType() == element)
    return value;
  return nullptr;
}

bool moe::isZeros(Value tensor) {
  auto splat = dyn_cast_or_null<FloatAttr>(getSplatValue(tensor));
  return splat && splat.getValue().isZero();
}
