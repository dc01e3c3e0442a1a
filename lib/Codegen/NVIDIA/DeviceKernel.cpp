// Connects a kernel to the runtime's launch.

#include "DeviceKernel.h"
#include "Instructions.h"
#include "moe/Codegen/MachineCode.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

DeviceModule::DeviceModule(ModuleOp host, int sm) : sm(sm) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(host.getLoc(), host.getBody());
  module = ModuleOp::create(b, StringRef(ptxSymbol));
  b.setInsertionPointToStart(module.getBody());
  // An external array with no size is the dynamic shared memory. Hopper's
  // swizzle repeats every 1024 bytes.
  sharedMemory = LLVM::GlobalOp::create(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), 0), /*isConstant=*/false,
      LLVM::Linkage::External, "shared_memory", Attribute(), /*alignment=*/1024,
      nvidia::sharedMemory);
}

Launch Launch::choose(Val condition, const Launch &a, const Launch &b) {
  return {select(condition, a.kernel, b.kernel),
          select(condition, a.blocks, b.blocks),
          select(condition, a.maps, b.maps),
          select(condition, a.mapCount, b.mapCount),
          select(condition, a.arguments, b.arguments),
          select(condition, a.count, b.count)};
}

Launch Launch::unless(Val condition) const {
  Launch launch = *this;
  launch.blocks = select(condition, 0, blocks);
  return launch;
}

void Launch::enqueue(Host &host) const {
  host.callRuntime(
      "moe_launch", offsetof(MoeAbiCall, launch),
      {kernel, blocks, maps.address, mapCount, arguments.address, count});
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

Val DeviceKernel::passMap(const TensorMap &map) {
  Value parameter = kb.getFunction().front().insertArgument(
      maps.size(), kb.getPointerType(), kb.getLoc());
  maps.push_back(map);
  return kb.wrap(parameter);
}

Ptr DeviceKernel::storeMaps() {
  constexpr int64_t fields = sizeof(MoeAbiTensorMap) / sizeof(int64_t);
  Ptr array = host.kb.allocate(kb.getI64Type(), fields * int64_t(maps.size()));
  for (auto [number, map] : llvm::enumerate(maps)) {
    int64_t bytes = sizeOf(map.data.element);
    Val matrixStride =
        map.matrixStride ? *map.matrixStride : map.rows * map.rowStride;
    std::array<Val, fields> values{host.kb.toInteger(map.data),
                                   bytes,
                                   map.columns,
                                   map.rows,
                                   map.matrices,
                                   map.rowStride * bytes,
                                   matrixStride * bytes,
                                   map.boxRows};
    for (auto [field, value] : llvm::enumerate(values))
      (array + (number * fields + field)).store(value);
  }
  return array;
}

void DeviceKernel::awaitEarlierKernels(Handover handover) {
  hasWaited = true;
  if (device.sm < 90 || together)
    return;
  using NVVM::GridDepActionKind;
  if (handover == Handover::BeforeWaiting)
    NVVM::GriddepcontrolOp::create(kb, GridDepActionKind::launch_dependents);
  NVVM::GriddepcontrolOp::create(kb, GridDepActionKind::wait);
  if (handover == Handover::AfterWaiting)
    NVVM::GriddepcontrolOp::create(kb, GridDepActionKind::launch_dependents);
}

Launch DeviceKernel::finish(Val blocks, int residentBlocks) {
  kb.finish();
  LLVM::LLVMFuncOp function = kb.getFunction();
  if (!hasWaited) {
    kb.setInsertionPointToStart(&function.front());
    awaitEarlierKernels();
  }
  for (unsigned number = 0; number < maps.size(); ++number) {
    constexpr int mapBytes = 128, mapAlignment = 64;
    function.setArgAttr(
        number, LLVM::LLVMDialect::getByValAttrName(),
        TypeAttr::get(LLVM::LLVMArrayType::get(kb.getI8Type(), mapBytes)));
    function.setArgAttr(number, LLVM::LLVMDialect::getAlignAttrName(),
                        kb.getI64IntegerAttr(mapAlignment));
    function.setArgAttr(number, NVVM::NVVMDialect::getGridConstantAttrName(),
                        kb.getUnitAttr());
  }
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(),
                    kb.getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    kb.getDenseI32ArrayAttr({threads, 1, 1}));
  // Without this, ptxas may spill in order to fit more blocks.
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                    kb.getI32IntegerAttr(residentBlocks));
  const char *start = device.sm >= 90 ? "early" : "after";
  device.kernels.push_back(
      llvm::json::Object{{"name", function.getName().str()},
                         {"threads", threads},
                         {"shared_bytes", sharedBytes},
                         {"start", together ? "together" : start}});
  return {device.kernels.size() - 1, blocks,           storeMaps(), maps.size(),
          storeArguments(),          getNumArguments()};
}
