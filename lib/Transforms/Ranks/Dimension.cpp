// Collects the axes of a dimension, and changes their sizes.

#include "Dimension.h"

#include "../Generics.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

std::string Dimension::Obstacle::describe(StringRef what) const {
  if (isa<func::ReturnOp>(op))
    return ("the function returns " + what).str();
  if (isa<arith::ConstantOp>(op))
    return ("a constant has different values for " + what).str();
  StringRef deed = hindrance == Hindrance::Reduces ? "reduces across"
                   : hindrance == Hindrance::ReadsPosition
                       ? "depends on its position among"
                       : "needs all of";
  return llvm::formatv("'{0}' {1} {2}", op->getName(), deed, what);
}

/// The op that makes `tensor`, and those that read it or capture it.
static SetVector<Operation *> getNeighbours(Value tensor) {
  SetVector<Operation *> ops;
  if (Operation *producer = tensor.getDefiningOp())
    ops.insert(producer);
  for (Operation *user : tensor.getUsers())
    ops.insert(tensor.getParentBlock()->findAncestorOpInBlock(*user));
  return ops;
}

void Dimension::add(Axis first) {
  size_t next = axes.size();
  for (axes.insert({first.tensor, first}); next < axes.size(); ++next) {
    Axis axis = axes.begin()[next].second;
    for (Operation *op : getNeighbours(axis.tensor)) {
      Passage passage = followAxis(op, axis);
      for (Axis same : passage.sameAxes)
        if (axes.insert({same.tensor, same}).first->second != same)
          passage.hindrance = Hindrance::NeedsAll;
      if (passage.hindrance != Hindrance::None)
        obstacles.push_back({op, passage.hindrance});
    }
  }
}

/// The slice starts in the same block, and as far into it.
static void cutOffset(tensor::ExtractSliceOp slice, Axis source,
                      int64_t parts) {
  auto offsets = llvm::to_vector(slice.getStaticOffsets());
  int64_t &offset = offsets[source.number];
  int64_t length = source.getSize() / source.blocks;
  offset = offset / length * (length / parts) + offset % length;
  slice.setStaticOffsets(offsets);
}

void Dimension::cut(int64_t parts) const {
  for (Axis axis : getAxes())
    if (auto slice = axis.tensor.getDefiningOp<tensor::ExtractSliceOp>())
      cutOffset(slice, getAxis(slice.getSource()), parts);
  for (Axis axis : getAxes())
    resize(axis, getAsIndexOpFoldResult(axis.tensor.getContext(),
                                        axis.getSize() / parts));
}

void moe::resize(Axis axis, OpFoldResult size) {
  /// Updates a list of sizes, and gives its static form.
  auto restate = [&](SmallVector<OpFoldResult> sizes, unsigned place,
                     MutableOperandRange operands) {
    sizes[place] = size;
    auto [constants, values] = decomposeMixedValues(sizes);
    operands.assign(values);
    return constants;
  };
  if (Operation *producer = axis.tensor.getDefiningOp())
    llvm::TypeSwitch<Operation *>(producer)
        .Case([&](tensor::EmptyOp op) {
          restate(op.getMixedSizes(), axis.number, op.getDynamicSizesMutable());
        })
        .Case([&](tensor::ExpandShapeOp op) {
          op.setStaticOutputShape(restate(op.getMixedOutputShape(), axis.number,
                                          op.getOutputShapeMutable()));
        })
        .Case([&](tensor::ExtractSliceOp op) {
          unsigned place = getKeptAxes(op)[axis.number];
          op.setStaticSizes(
              restate(op.getMixedSizes(), place, op.getSizesMutable()));
        });
  auto type = cast<RankedTensorType>(axis.tensor.getType());
  auto shape = llvm::to_vector(type.getShape());
  shape[axis.number] =
      isa<Value>(size) ? ShapedType::kDynamic : *getConstantIntValue(size);
  axis.tensor.setType(type.clone(shape));
}

void moe::unshareSplats(func::FuncOp function) {
  function.walk([](Operation *user) {
    if (isa<tensor::DimOp>(user))
      return;
    for (OpOperand &use : user->getOpOperands()) {
      Value tensor = use.get();
      TypedAttr splat = isa<RankedTensorType>(tensor.getType())
                            ? getSplatValue(tensor)
                            : nullptr;
      if (!splat)
        continue;
      GenericBuilder b(tensor.getLoc(),
                       tensor.getParentBlock()->findAncestorOpInBlock(*user));
      use.set(getViewRoot(tensor).getDefiningOp<tensor::EmptyOp>()
                  ? tensor::EmptyOp::create(b, b.sizes(tensor), splat.getType())
                  : b.filled(b.sizes(tensor), splat));
    }
  });
}
