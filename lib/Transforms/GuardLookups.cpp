// A backward function looks elements up by saved indices. They come back from
// the caller, so they are checked like a caller's ids.

#include "Generics.h"
#include "MatmulStages.h"
#include "moe/Transforms/Operands.h"

using namespace mlir;
using namespace moe;

/// Whether `index` is computed from an element of a tensor, and not checked.
static bool isUncheckedData(Value index) {
  SetVector<Value> inputs(llvm::from_range, ValueRange(index));
  for (size_t i = 0; i < inputs.size(); ++i) {
    Operation *producer = inputs[i].getDefiningOp();
    if (producer ? isa<tensor::ExtractOp>(producer)
                 : isa<linalg::GenericOp>(
                       Value(inputs[i]).getParentRegion()->getParentOp()))
      return true;
    if (producer && !isa<CheckIndexOp, tensor::DimOp>(producer))
      inputs.insert_range(getInputs(producer));
  }
  return false;
}

void moe::guardLookups(func::FuncOp function) {
  if (!function->hasAttr(MoEDialect::followsAttrName))
    return;
  function.walk([](tensor::ExtractOp op) {
    // What is already in a stage was guarded before it got there.
    if (op->getParentOfType<RowStageOp>() ||
        op->getParentOfType<MatmulStageOp>())
      return;
    GenericBuilder b(op.getLoc(), op);
    for (auto [axis, index] : llvm::enumerate(op.getIndicesMutable())) {
      if (!isUncheckedData(index.get()))
        continue;
      Value bound = b.createOrFold<tensor::DimOp>(op.getTensor(), axis);
      Value checked =
          CheckIndexOp::create(b, b.getI32Type(), IndexKind::Expert,
                               b.convert(index.get(), b.getI64Type()), bound);
      index.set(b.toIndex(arith::MaxSIOp::create(b, checked, b.i32(0))));
    }
  });
}
