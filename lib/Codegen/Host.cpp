// Reads a call, and lays out its workspace.

#include "Host.h"
#include "Balancing.h"
#include "moe/Transforms/Passes.h"

#include <map>

using namespace mlir;
using namespace moe;

/// In an aligned workspace, each buffer starts one of a GPU's cache lines.
static constexpr int64_t bufferAlignment = 128;

static int64_t getBufferNumber(OpResult result) {
  return result.getOwner()->getAttrOfType<DenseI64ArrayAttr>(
      buffersAttrName)[result.getResultNumber()];
}

Host::Host(ModuleOp module, StringRef name, func::FuncOp source,
           Backend &backend)
    : kb(module, source.getLoc(), name,
         {LLVM::LLVMPointerType::get(module.getContext())}),
      source(source) {
  std::map<int64_t, Val> sizes;
  Val scratchBytes = 0;
  for (Operation &op : source.front()) {
    if (!isStage(&op))
      continue;
    auto sinkhorn = dyn_cast<SinkhornOp>(op);
    scratchBytes =
        max(scratchBytes, sinkhorn ? getSinkhornScratchBytes(*this, sinkhorn)
                                   : backend.getScratchBytes(*this, &op));
    for (OpResult result : op.getResults()) {
      auto type = cast<RankedTensorType>(result.getType());
      if (int64_t number = getBufferNumber(result);
          number >= source.getNumResults())
        sizes[number] = max(sizes[number], getRows(result) * getRowBytes(type));
    }
  }
  for (auto [number, bytes] : sizes) {
    bufferOffsets[number] = scratchOffset;
    scratchOffset = scratchOffset + roundUp(bytes, bufferAlignment);
  }
  workspaceBytes = scratchOffset + scratchBytes;
}

Val Host::getInteger(size_t offset) {
  return Ptr{getCall(), kb.getI64Type()}.plusBytes(offset).load();
}

Val Host::getPointer(size_t offset) {
  return Ptr{getCall(), kb.getPointerType()}.plusBytes(offset).load();
}

void Host::callRuntime(StringRef name, size_t offset, ArrayRef<Val> arguments) {
  Vals all{getCall()};
  llvm::append_range(all, arguments);
  kb.outline(name, llvm::to_vector(llvm::make_pointer_range(all)),
             [&](KernelBuilder &wrapper) {
               Ptr member = Ptr{all[0], kb.getPointerType()}.plusBytes(offset);
               wrapper.call(member.load(), {}, all);
             });
}

Val Host::getElement(size_t arrayOffset, int64_t index) {
  return (Ptr{getPointer(arrayOffset), kb.getI64Type()} + index).load();
}

Val Host::getRows(Extent extent) {
  if (extent.isStatic())
    return kb.i64(extent.times);
  return getElement(offsetof(MoeAbiCall, rows), extent.argument) * extent.times;
}

Val Host::getRowStride(BlockArgument argument) {
  return getElement(offsetof(MoeAbiCall, rowStrides), argument.getArgNumber());
}

Ptr Host::getWorkspace(Val offset) {
  return Ptr{getPointer(offsetof(MoeAbiCall, workspace)), kb.getI8Type()} +
         offset;
}

Ptr Host::getData(Value root) {
  Type element = getElementTypeOrSelf(root);
  auto getTensor = [&](int64_t number) {
    return kb.toPointer(getElement(offsetof(MoeAbiCall, tensors), number),
                        element);
  };
  if (auto argument = dyn_cast<BlockArgument>(root))
    return getTensor(argument.getArgNumber());
  int64_t number = getBufferNumber(cast<OpResult>(root));
  if (number < source.getNumResults())
    return getTensor(source.getNumArguments() + number);
  return getWorkspace(bufferOffsets.at(number)).as(element);
}
