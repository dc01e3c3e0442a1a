// Reads a call, and lays out its workspace.

#include "Host.h"
#include "Balancing.h"
#include "Collectives.h"
#include "moe/Codegen/MachineCode.h"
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

static Val getScratchBytes(Host &host, Backend &backend, Operation *stage) {
  if (auto sinkhorn = dyn_cast<SinkhornOp>(stage))
    return getSinkhornScratchBytes(host, sinkhorn);
  if (auto sum = dyn_cast<AllReduceOp>(stage))
    return getAllReduceScratchBytes(host, sum);
  return backend.getScratchBytes(host, stage);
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
    scratchBytes = max(scratchBytes, getScratchBytes(*this, backend, &op));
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

Val Host::getText(StringRef text) {
  std::string name = ("moe text: " + text).str();
  auto global = kb.getModule().lookupSymbol<LLVM::GlobalOp>(name);
  if (!global) {
    global = addTextGlobal(kb.getModule(), name, text);
    global.setLinkage(LLVM::Linkage::Private);
  }
  return kb.make<LLVM::AddressOfOp>(global);
}

void moe::callRuntime(Val call, StringRef name, size_t offset,
                      ArrayRef<Val> arguments) {
  KernelBuilder &kb = call.getBuilder();
  Vals all{call};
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
  if (extent.isReceived())
    return getInteger(offsetof(MoeAbiCall, receiveRows)) * extent.times;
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
