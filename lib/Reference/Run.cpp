// Compiles a program's reference lowering in this process, and calls it.

#include "Run.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/ExecutionEngine/ExecutionEngine.h"
#include "mlir/ExecutionEngine/OptUtils.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemAlloc.h"
#include "llvm/Support/TargetSelect.h"

#include <bit>

using namespace mlir;
using namespace moe;

static std::optional<DLDataType> getDataType(Type element) {
  if (element.isBF16())
    return DLDataType{kDLBfloat, 16, 1};
  if (element.isF16() || element.isF32() || element.isF64())
    return DLDataType{kDLFloat, uint8_t(element.getIntOrFloatBitWidth()), 1};
  for (uint8_t bits : {8, 16, 32, 64})
    if (element.isSignlessInteger(bits))
      return DLDataType{kDLInt, bits, 1};
  return std::nullopt;
}

static llvm::Error expectSupported(TypeRange types) {
  for (Type type : types)
    if (auto tensor = dyn_cast<RankedTensorType>(type);
        !tensor || !getDataType(tensor.getElementType()))
      return llvm::createStringError(
          llvm::formatv("the reference cannot take or return {0}", type));
  return llvm::Error::success();
}

static bool isDense(const DLTensor &tensor) {
  ArrayRef<int64_t> shape = getShape(tensor);
  if (!tensor.strides || llvm::is_contained(shape, 0))
    return true;
  for (auto [i, stride] : llvm::enumerate(computeStrides(shape)))
    if (shape[i] > 1 && tensor.strides[i] != stride)
      return false;
  return true;
}

static bool hasType(const DLTensor &tensor, RankedTensorType type) {
  DLDataType dtype = *getDataType(type.getElementType());
  return tensor.dtype.code == dtype.code && tensor.dtype.bits == dtype.bits &&
         tensor.dtype.lanes == 1 &&
         llvm::all_of(getShape(tensor), [](int64_t n) { return n >= 0; }) &&
         succeeded(verifyCompatibleShape(getShape(tensor), type.getShape()));
}

llvm::Error moe::expectTypes(StringRef role, ArrayRef<DLTensor> tensors,
                             TypeRange types) {
  if (llvm::Error error = expectSupported(types))
    return error;
  if (tensors.size() != types.size())
    return llvm::createStringError(llvm::formatv(
        "expected {0} {1}s, but got {2}", types.size(), role, tensors.size()));
  for (auto [i, tensor, type] : llvm::enumerate(tensors, types)) {
    if (!hasType(tensor, cast<RankedTensorType>(type)))
      return llvm::createStringError(llvm::formatv(
          "{0} {1} must be {2}, but has shape [{3}] and {4}-bit elements of "
          "DLPack kind {5}",
          role, i, type, llvm::iterator_range(getShape(tensor)),
          unsigned(tensor.dtype.bits), unsigned(tensor.dtype.code)));
    if (tensor.device.device_type != kDLCPU || !isDense(tensor))
      return llvm::createStringError(
          llvm::formatv("{0} {1} must be dense and in host memory", role, i));
  }
  return llvm::Error::success();
}

/// What the running program has allocated, so that a fault leaks nothing.
static thread_local DenseSet<void *> allocations;

static void *allocate(size_t bytes) {
  return *allocations.insert(llvm::safe_malloc(bytes)).first;
}

static void release(void *block) {
  allocations.erase(block);
  std::free(block);
}

static llvm::Expected<std::unique_ptr<ExecutionEngine>>
compileForHost(ModuleOp module) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  auto host = llvm::orc::JITTargetMachineBuilder::detectHost();
  if (!host)
    return host.takeError();
  auto machine = host->createTargetMachine();
  if (!machine)
    return machine.takeError();
  auto optimize = makeOptimizingTransformer(2, 0, machine->get());
  auto engine =
      ExecutionEngine::create(module,
                              {.transformer = optimize,
                               .enableGDBNotificationListener = false,
                               .enablePerfNotificationListener = false},
                              std::move(*machine));
  if (!engine)
    return engine;
  (*engine)->registerSymbols([](llvm::orc::MangleAndInterner name) {
    using Symbol = llvm::orc::ExecutorSymbolDef;
    return llvm::orc::SymbolMap{
        {name("_mlir_memref_to_llvm_alloc"), Symbol::fromPtr(&allocate)},
        {name("_mlir_memref_to_llvm_free"), Symbol::fromPtr(&release)}};
  });
  // The engine optimises at the first lookup, and needs `optimize` until then.
  if (auto entry = (*engine)->lookupPacked(entryName); !entry)
    return entry.takeError();
  return engine;
}

namespace {
/// The words of upstream's memref descriptor. Sizes and then strides follow.
enum DescriptorWord { Allocated, Aligned, Offset, FirstSize };
} // namespace

static size_t countDescriptorWords(RankedTensorType type) {
  return FirstSize + 2 * type.getRank();
}

static void appendDescriptor(SmallVectorImpl<int64_t> &words,
                             const DLTensor &tensor) {
  auto address = std::bit_cast<int64_t>(getData(tensor));
  words.append({address, address, 0});
  llvm::append_range(words, getShape(tensor));
  llvm::append_range(words, computeStrides(getShape(tensor)));
}

/// Results have the identity layout, so their offset is 0 and they are dense.
static HostTensor copyResult(ArrayRef<int64_t> descriptor,
                             RankedTensorType type) {
  DLDataType dtype = *getDataType(type.getElementType());
  ArrayRef<int64_t> shape = descriptor.slice(FirstSize, type.getRank());
  const auto *data = std::bit_cast<const std::byte *>(descriptor[Aligned]);
  int64_t bytes = ShapedType::getNumElements(shape) * (dtype.bits / 8);
  return {dtype, shape, {data, data + bytes}};
}

llvm::Expected<std::vector<HostTensor>> moe::run(Program program,
                                                 ArrayRef<DLTensor> arguments) {
  FunctionType type = program.function.getFunctionType();
  if (llvm::Error error = expectTypes("argument", arguments, type.getInputs()))
    return error;
  if (llvm::Error error = expectSupported(type.getResults()))
    return error;
  auto faults = lowerToLLVM(program);
  if (!faults)
    return faults.takeError();
  auto engine = compileForHost(*program.module);
  if (!engine)
    return engine.takeError();

  SmallVector<int64_t> inputs, outputs(1);
  for (const DLTensor &argument : arguments)
    appendDescriptor(inputs, argument);
  for (Type result : type.getResults())
    outputs.append(countDescriptorWords(cast<RankedTensorType>(result)), 0);
  SmallVector<void *> pointers(llvm::make_pointer_range(inputs));
  pointers.push_back(outputs.data());

  llvm::scope_exit releaseAll([] {
    for (void *block : std::exchange(allocations, DenseSet<void *>()))
      std::free(block);
  });
  if (llvm::Error error = (*engine)->invokePacked(entryName, pointers))
    return error;
  if (int64_t fault = outputs.back())
    return llvm::createStringError((*faults)[fault - 1]);

  std::vector<HostTensor> results;
  ArrayRef<int64_t> descriptors = outputs;
  for (Type result : type.getResults()) {
    auto tensor = cast<RankedTensorType>(result);
    results.push_back(copyResult(descriptors, tensor));
    descriptors = descriptors.drop_front(countDescriptorWords(tensor));
  }
  return results;
}

llvm::Expected<std::vector<HostTensor>>
moe::runReference(ModuleOp module, StringRef function,
                  ArrayRef<DLTensor> arguments) {
  llvm::Expected<Program> program = extractProgram(module, function);
  if (!program)
    return program.takeError();
  return run(std::move(*program), arguments);
}
