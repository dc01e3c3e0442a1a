// Loads a module's PTX and launches its kernels.

#include "CudaProgram.h"
#include "Faults.h"

#include <exception>

using namespace moe::runtime;

constexpr std::string_view oldDriverAdvice =
    "; update it, or compile the layer with --target cuda:sm_80";

static void requireSupport(const CudaDevice &device, const Manifest &manifest) {
  int present = device.getComputeCapability();
  if (manifest.isExact && present != manifest.computeCapability)
    fail(MoeUnsupported, "the module runs only on sm_",
         manifest.computeCapability, ", but ", device.getInfo().name, " is sm_",
         present,
         "; compile the layer again with --target cuda on this machine, or "
         "with --target cuda:sm_80 for every GPU from sm_80 on");
  if (present < manifest.computeCapability)
    fail(MoeUnsupported, "the module needs sm_", manifest.computeCapability,
         " or later, but ", device.getInfo().name, " is sm_", present);

  const cuda::Driver &driver = cuda::getDriver();
  if (manifest.isExact)
    driver.encodeTensorMap.require(oldDriverAdvice);
  for (const KernelSpec &spec : manifest.kernels)
    if (spec.start != KernelSpec::Start::After)
      driver.launchWithAttributes.require(oldDriverAdvice);
}

static cuda::Handle loadPTX(const char *ptx) {
  char log[8192] = "";
  int options[] = {cuda::JitErrorLog, cuda::JitErrorLogBytes};
  void *values[] = {log, reinterpret_cast<void *>(sizeof(log) - 1)};
  cuda::Handle module;
  cuda::Result result = cuda::getDriver().loadModule.unchecked(
      &module, ptx, std::size(options), options, values);
  if (result == cuda::ErrorUnsupportedPTXVersion)
    fail(MoeUnsupported, "the NVIDIA driver is too old for the module's PTX",
         oldDriverAdvice);
  if (result)
    cuda::failWith(result, "loading the module's PTX", log);
  return module;
}

CudaProgram::CudaProgram(const CudaDevice &device, const Manifest &manifest,
                         const char *ptx)
    : device(device), manifest(manifest) {
  requireSupport(device, manifest);
  const cuda::Driver &driver = cuda::getDriver();
  CudaDevice::Scope scope(device);
  module = device.own(loadPTX(ptx), driver.unloadModule);
  for (const KernelSpec &spec : manifest.kernels) {
    cuda::Handle &kernel = kernels.emplace_back();
    if (cuda::Result result = driver.getFunction.unchecked(
            &kernel, module.get(), spec.name.c_str()))
      cuda::failWith(result, concat("finding kernel '", spec.name, "'"));
    // A kernel has to ask for more than 48 KB.
    if (cuda::Result result = driver.setFunctionAttribute.unchecked(
            kernel, cuda::FunctionMaxDynamicSharedBytes, spec.sharedBytes))
      cuda::failWith(result,
                     concat("giving kernel '", spec.name, "' ",
                            spec.sharedBytes, " bytes of shared memory"));
    // Kernels can overlap only if they divide L1 and shared memory alike.
    if (spec.start == KernelSpec::Start::Early)
      driver.setFunctionAttribute(kernel, cuda::FunctionSharedPercent, 100);
  }
  faults = device.own(device.allocate(sizeof(Faults)), driver.free);
  clearFaults();
}

static void encode(const MoeAbiTensorMap &map, const KernelSpec &kernel,
                   cuda::TensorMap &encoded) {
  constexpr uint32_t boxRowBytes = 128, steps[] = {1, 1, 1};
  bool isWide = map.elementBytes == 4;
  uint32_t box[] = {boxRowBytes / (isWide ? 4 : 2), uint32_t(map.boxRows), 1};
  const auto &encodeTensorMap = cuda::getDriver().encodeTensorMap;
  encodeTensorMap.require(oldDriverAdvice);
  // Kernels walk along rows, so with 256 bytes one box's misses in L2 bring in
  // the next box too.
  if (cuda::Result result = encodeTensorMap.unchecked(
          &encoded, isWide ? cuda::MapUInt32 : cuda::MapUInt16, std::size(box),
          map.data, reinterpret_cast<const uint64_t *>(map.sizes),
          reinterpret_cast<const uint64_t *>(map.strides), box, steps,
          cuda::MapInterleaveNone, cuda::MapSwizzle128, cuda::MapPromote256,
          cuda::MapFillZeros))
    cuda::failWith(
        result, concat("encoding a tensor map for kernel '", kernel.name, "'"),
        concat("it has ", map.sizes[2], " matrices of ", map.sizes[1], " x ",
               map.sizes[0], " at ", map.data, ", strides of ", map.strides[1],
               " and ", map.strides[0], " bytes, and boxes of ", map.boxRows,
               " rows"));
}

static cuda::Result enqueue(cuda::Handle kernel, const KernelSpec &spec,
                            unsigned blocks, void *stream, void **parameters) {
  const cuda::Driver &driver = cuda::getDriver();
  if (spec.start == KernelSpec::Start::After)
    return driver.launch.unchecked(kernel, blocks, 1, 1, spec.threads, 1, 1,
                                   spec.sharedBytes, stream, parameters,
                                   /*extra=*/nullptr);
  cuda::LaunchAttribute attribute{
      .id = spec.start == KernelSpec::Start::Early
                ? cuda::LaunchProgrammaticSerialization
                : cuda::LaunchCooperative,
      .value = {1}};
  cuda::LaunchConfig config{.grid = {blocks, 1, 1},
                            .block = {unsigned(spec.threads), 1, 1},
                            .sharedBytes = unsigned(spec.sharedBytes),
                            .stream = stream,
                            .attributes = &attribute,
                            .numAttributes = 1};
  return driver.launchWithAttributes.unchecked(&config, kernel, parameters,
                                               /*extra=*/nullptr);
}

void CudaProgram::launch(void *stream, int64_t kernel, int64_t blocks,
                         std::span<const MoeAbiTensorMap> maps,
                         std::span<const int64_t> arguments) const {
  constexpr size_t maxBytes = 4096;
  const KernelSpec &spec = manifest.kernels.at(kernel);
  size_t bytes = maps.size() * sizeof(cuda::TensorMap) + arguments.size_bytes();
  if (blocks < 0 || blocks > INT32_MAX || bytes > maxBytes)
    fail(MoeUnsupported, "kernel '", spec.name, "' needs ", blocks,
         " blocks and ", bytes, " bytes of parameters, but CUDA allows ",
         INT32_MAX, " and ", maxBytes);

  // The driver copies the parameters before it returns.
  cuda::TensorMap encoded[maxBytes / sizeof(cuda::TensorMap)];
  void *parameters[maxBytes / sizeof(int64_t)], **next = parameters;
  for (size_t i = 0; i < maps.size(); ++i) {
    encode(maps[i], spec, encoded[i]);
    *next++ = &encoded[i];
  }
  for (const int64_t &argument : arguments)
    *next++ = const_cast<int64_t *>(&argument);
  if (cuda::Result result =
          enqueue(kernels[kernel], spec, blocks, stream, parameters))
    cuda::failWith(result, concat("launching kernel '", spec.name, "' on ",
                                  blocks, " blocks"));
}

struct CudaProgram::Call : MoeAbiCall {
  /// Unless an earlier step has failed, runs one that returns its name.
  template <typename Step>
  void attempt(const Step &step) noexcept {
    if (failure)
      return;
    try {
      const char *name = step();
      if (observer)
        observer(name);
    } catch (...) {
      failure = std::current_exception();
    }
  }

  const CudaProgram &program;
  void *stream;
  const Observer &observer;
  /// Exceptions cannot pass through generated code, so they wait here.
  std::exception_ptr failure;
};

void CudaProgram::run(MoeAbiRun *entry, const MoeAbiCall &common, void *stream,
                      const Observer &observer) const {
  Call call{common, *this, stream, observer};
  call.faults = static_cast<MoeAbiFault *>(faults.get());
  call.multiprocessors = device.getMultiprocessors();
  call.launch = [](MoeAbiCall *base, int64_t kernel, int64_t blocks,
                   const MoeAbiTensorMap *maps, int64_t mapCount,
                   const int64_t *arguments, int64_t count) {
    Call &call = *static_cast<Call *>(base);
    if (blocks != 0)
      call.attempt([&] {
        call.program.launch(call.stream, kernel, blocks,
                            std::span(maps, mapCount),
                            std::span(arguments, count));
        return call.program.manifest.kernels[kernel].name.c_str();
      });
  };
  call.clear = [](MoeAbiCall *base, void *data, int64_t words) {
    Call &call = *static_cast<Call *>(base);
    if (words != 0)
      call.attempt([&] {
        cuda::getDriver().enqueueFill(data, 0, words, call.stream);
        return "clear";
      });
  };
  CudaDevice::Scope scope(device);
  entry(&call);
  if (call.failure)
    std::rethrow_exception(call.failure);
}

void CudaProgram::clearFaults() const {
  Faults none{};
  device.upload(faults.get(), &none, sizeof(none));
}

void CudaProgram::checkFaults(void *stream) const {
  device.synchronize(stream);
  Faults found;
  device.download(&found, faults.get(), sizeof(found));
  try {
    reportFaults(found);
  } catch (...) {
    // Only now, or a clean query could erase a fault of another stream.
    clearFaults();
    throw;
  }
}
