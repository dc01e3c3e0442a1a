// Connects a kernel to the runtime's launch.

#include "DeviceKernel.h"
#include "Instructions.h"
#include "moe/Codegen/MachineCode.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

DeviceModule::DeviceModule(ModuleOp host) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(host.getLoc(), host.getBody());
  module = ModuleOp::create(b, StringRef(ptxSymbol));
  b.setInsertionPointToStart(module.getBody());
  // An external array with no size is the dynamic shared memory.
  sharedMemory = LLVM::GlobalOp::create(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), 0), /*isConstant=*/false,
      LLVM::Linkage::External, "shared_memory", Attribute(), /*alignment=*/128,
      nvidia::sharedMemory);
}

Launch Launch::choose(Val condition, const Launch &a, const Launch &b) {
  return {select(condition, a.kernel, b.kernel),
          select(condition, a.blocks, b.blocks),
          select(condition, a.arguments, b.arguments),
          select(condition, a.count, b.count)};
}

void Launch::enqueue(Host &host) const {
  host.callRuntime("moe_launch", offsetof(MoeAbiCall, launch),
                   {kernel, blocks, arguments.address, count});
}

DeviceKernel::DeviceKernel(Host &host, DeviceModule &device, Operation *stage,
                           StringRef role, int threads)
    : Kernel(host, device.module, stage, role, {},
             {.integerBits = 32,
              .addressSpace = globalMemory,
              .alignment = MOE_ABI_DEVICE_ALIGNMENT}),
      device(device), threads(threads) {}

Val DeviceKernel::receive(unsigned) { return kb.addParameter(kb.getI64Type()); }

Ptr DeviceKernel::getSharedMemory(int64_t bytes) {
  sharedBytes = std::max(sharedBytes, bytes);
  return {kb.make<LLVM::AddressOfOp>(device.sharedMemory), kb.getI8Type()};
}

Launch DeviceKernel::finish(Val blocks) {
  kb.finish();
  LLVM::LLVMFuncOp function = kb.getFunction();
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(),
                    kb.getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    kb.getDenseI32ArrayAttr({threads, 1, 1}));
  // Without this, ptxas may spill in order to fit more blocks.
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                    kb.getI32IntegerAttr(1));
  device.kernels.push_back(
      llvm::json::Object{{"name", function.getName().str()},
                         {"threads", threads},
                         {"shared_bytes", sharedBytes}});
  return {device.kernels.size() - 1, blocks, storeArguments(),
          getNumArguments()};
}
