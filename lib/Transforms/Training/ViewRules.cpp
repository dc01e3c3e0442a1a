// The rules of casts, reshapes and slices.

#include "../Matchers.h"
#include "Rules.h"
#include "moe/Transforms/Extent.h"

using namespace mlir;
using namespace moe;

static Value expand(GenericBuilder &b, Value tensor, Value like,
                    ArrayRef<ReassociationIndices> groups) {
  Type type =
      cast<ShapedType>(like.getType()).clone(getElementTypeOrSelf(tensor));
  return tensor::ExpandShapeOp::create(b, type, tensor, groups, b.sizes(like));
}

/// The terms of two slices that are the halves of one axis, or that take turns
/// along the last, as one join. Null for any other slices.
static Value joinSlices(GenericBuilder &b, Adjoints::SliceTerm first,
                        Adjoints::SliceTerm second) {
  if (first.slice.getStaticOffsets().vec() >
      second.slice.getStaticOffsets().vec())
    std::swap(first, second);
  RankedTensorType whole = first.slice.getSourceType();
  RankedTensorType part = first.slice.getType();
  int64_t rank = whole.getRank(), axis = rank - 1;
  if (part.getRank() != rank || second.slice.getType() != part ||
      !isStageFloat(first.term))
    return nullptr;
  while (axis > 0 && part.getDimSize(axis) == whole.getDimSize(axis))
    --axis;
  if (axis < 1 || !haveSameRows(first.slice, first.slice.getSource()) ||
      !haveSameRows(second.slice, first.slice.getSource()))
    return nullptr;

  int64_t half = part.getDimSize(axis);
  bool interleaved =
      axis == rank - 1 && first.slice.getStaticStrides()[axis] == 2;
  SmallVector<int64_t> shape(part.getShape()), offsets(rank, 0),
      strides(rank, 1);
  shape[axis] = 2 * half;
  strides[axis] += interleaved;
  for (Adjoints::SliceTerm each : {first, second}) {
    if (each.slice.getStaticOffsets() != ArrayRef(offsets) ||
        each.slice.getStaticStrides() != ArrayRef(strides) ||
        whole.getShape() != ArrayRef(shape))
      return nullptr;
    offsets[axis] = interleaved ? 1 : half;
  }
  if (rank == 2)
    return JoinOp::create(b, first.term, second.term, interleaved);
  ReassociationIndices groups[] = {llvm::to_vector<2>(llvm::seq(axis)),
                                   llvm::to_vector<2>(llvm::seq(axis, rank))};
  Value left = tensor::CollapseShapeOp::create(b, first.term, groups);
  Value right = tensor::CollapseShapeOp::create(b, second.term, groups);
  return expand(b, JoinOp::create(b, left, right, interleaved),
                first.slice.getSource(), groups);
}

/// A slice's term, with zeros around it.
static Value pad(GenericBuilder &b, Adjoints::SliceTerm part) {
  tensor::ExtractSliceOp slice = part.slice;
  Type element = getElementTypeOrSelf(part.term);
  ArrayRef<int64_t> offsets = slice.getStaticOffsets(),
                    strides = slice.getStaticStrides();
  SmallVector<OpFoldResult> sizes = b.sizes(slice.getSource());
  return b.map(sizes, element, {}, [&](ValueRange) {
    Value isInside = b.constant(b.getBoolAttr(true));
    SmallVector<Value> indices;
    for (auto [axis, size] : llvm::enumerate(slice.getStaticSizes())) {
      Value index = b.position(axis);
      if (offsets[axis] != 0 || strides[axis] != 1 ||
          size != slice.getSourceType().getDimSize(axis)) {
        Value offset = b.subtract(index, b.index(offsets[axis]));
        Value stride = b.index(strides[axis]);
        index = b.divide(offset, stride);
        isInside = b.both(isInside, b.equal(b.multiply(index, stride), offset));
        isInside = b.both(isInside, b.less(b.index(-1), index));
        isInside = b.both(isInside, b.less(index, b.index(size)));
      }
      if (!slice.getDroppedDims().test(axis))
        indices.push_back(index);
    }
    Value zero = b.constant(b.getZeroAttr(element));
    return b.when(isInside, [&] { return b.at(part.term, indices); }, zero);
  });
}

SmallVector<Value> moe::assembleSlices(GenericBuilder &b,
                                       ArrayRef<Adjoints::SliceTerm> terms) {
  if (terms.size() == 2)
    if (Value joined = joinSlices(b, terms[0], terms[1]))
      return {joined};
  return llvm::map_to_vector(
      terms, [&](Adjoints::SliceTerm term) { return pad(b, term); });
}

static LogicalResult differentiate(GenericBuilder &b, tensor::ExtractSliceOp op,
                                   Adjoints &adjoints) {
  bool takesAllRows =
      op.getSourceType().getRank() > 0 && op.isDynamicSize(0) &&
      op.getSourceType().isDynamicDim(0) && op.getStaticOffsets()[0] == 0 &&
      op.getStaticStrides()[0] == 1 && haveSameRows(op, op.getSource());
  if (!op.getOffsets().empty() || !op.getStrides().empty() ||
      op.getSizes().size() > takesAllRows ||
      llvm::is_contained(op.getStaticStrides(), 0))
    return op.emitOpError(
        "has no rule of differentiation unless its offsets and strides are "
        "constant, and its sizes too or all the rows of a dynamic tensor");
  adjoints.addSlice(op, adjoints.get(b, op));
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, tensor::CastOp op,
                                   Adjoints &adjoints) {
  if (!op.getSource().getType().hasRank() || !op.getType().hasRank())
    return op.emitOpError(
        "has no rule of differentiation for unranked tensors");
  adjoints.add(op.getSource(), [&] {
    return tensor::CastOp::create(b, op.getSource().getType(),
                                  adjoints.get(b, op));
  });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, tensor::ExpandShapeOp op,
                                   Adjoints &adjoints) {
  adjoints.add(op.getSrc(), [&] {
    return tensor::CollapseShapeOp::create(
        b, op.getSrcType(), adjoints.get(b, op), op.getReassociationIndices());
  });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b,
                                   tensor::CollapseShapeOp op,
                                   Adjoints &adjoints) {
  adjoints.add(op.getSrc(), [&] {
    return expand(b, adjoints.get(b, op), op.getSrc(),
                  op.getReassociationIndices());
  });
  return success();
}

void moe::attachViewRules(MLIRContext &context) {
  attachRule<tensor::CastOp, differentiate>(context);
  attachRule<tensor::CollapseShapeOp, differentiate>(context);
  attachRule<tensor::ExpandShapeOp, differentiate>(context);
  attachRule<tensor::ExtractSliceOp, differentiate>(context);
}
