// Loads a module's PTX and launches its kernels.

#include "CudaProgram.h"
#include "Communicator.h"
#include "CudaTrace.h"
#include "Faults.h"
#include "NcclTransport.h"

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
                            unsigned blocks, const CudaCall &call,
                            void **parameters) {
  const cuda::Driver &driver = cuda::getDriver();
  // In a graph, an early kernel could also start ahead of NCCL's, and take the
  // multiprocessors that were left for it.
  if (spec.start == KernelSpec::Start::After ||
      (spec.start == KernelSpec::Start::Early && call.followsMessages))
    return driver.launch.unchecked(kernel, blocks, 1, 1, spec.threads, 1, 1,
                                   spec.sharedBytes, call.stream, parameters,
                                   /*extra=*/nullptr);
  cuda::LaunchAttribute attribute{
      .id = spec.start == KernelSpec::Start::Early
                ? cuda::LaunchProgrammaticSerialization
                : cuda::LaunchCooperative,
      .value = {1}};
  cuda::LaunchConfig config{.grid = {blocks, 1, 1},
                            .block = {unsigned(spec.threads), 1, 1},
                            .sharedBytes = unsigned(spec.sharedBytes),
                            .stream = call.stream,
                            .attributes = &attribute,
                            .numAttributes = 1};
  return driver.launchWithAttributes.unchecked(&config, kernel, parameters,
                                               /*extra=*/nullptr);
}

void CudaProgram::launch(const CudaCall &call, int64_t kernel, int64_t blocks,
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
          enqueue(kernels[kernel], spec, blocks, call, parameters))
    cuda::failWith(result, concat("launching kernel '", spec.name, "' on ",
                                  blocks, " blocks"));
}

struct CudaProgram::Call : CudaCall {
  /// Unless an earlier step has failed, runs one that returns its name.
  template <typename Step>
  void enqueue(const Step &step) noexcept {
    attempt([&] {
      const char *name = step();
      followsMessages = false;
      if (observer)
        observer(name);
    });
  }

  const CudaProgram &program;
  const Observer &observer;
};

static void attachTrace(CudaCall &traced, CudaTrace *trace) {
  traced.trace = trace;
  traced.observe = [](MoeAbiCall *base, const char *name, const int32_t *counts,
                      int64_t experts) {
    auto &call = *static_cast<CudaCall *>(base);
    call.attempt([&] {
      call.trace->endStage(name, std::span(counts, counts ? experts : 0));
    });
  };
  traced.resume = [](ActiveCall &call) {
    static_cast<CudaCall &>(call).trace->skip();
  };
}

void CudaProgram::run(MoeAbiRun *entry, const ActiveCall &common, void *stream,
                      const Observer &observer, CudaTrace *trace) const {
  Call call{{common}, *this, observer};
  call.stream = stream;
  call.faults = static_cast<MoeAbiFault *>(faults.get());
  call.multiprocessors = device.getMultiprocessors();
  call.launch = [](MoeAbiCall *base, int64_t kernel, int64_t blocks,
                   const MoeAbiTensorMap *maps, int64_t mapCount,
                   const int64_t *arguments, int64_t count) {
    Call &call = *static_cast<Call *>(base);
    if (blocks != 0)
      call.enqueue([&] {
        call.program.launch(call, kernel, blocks, std::span(maps, mapCount),
                            std::span(arguments, count));
        return call.program.manifest.kernels[kernel].name.c_str();
      });
  };
  call.clear = [](MoeAbiCall *base, void *data, int64_t words) {
    Call &call = *static_cast<Call *>(base);
    if (words != 0)
      call.enqueue([&] {
        cuda::getDriver().enqueueFill(data, 0, words, call.stream);
        return "clear";
      });
  };
  if (trace)
    attachTrace(call, trace);
  // A communicator on a GPU has no other kind of transport.
  if (Transport *transport = call.getTransport())
    static_cast<NcclTransport *>(transport)->serve(call);
  CudaDevice::Scope scope(device);
  call.run(entry);
}

void CudaProgram::trace(MoeAbiRun *entry, const ActiveCall &call,
                        const MoeCall &given, MoeEventCallback *report,
                        void *context) const {
  CudaDevice::Scope scope(device);
  CudaTrace trace(device, given.stream);
  run(entry, call, given.stream, {}, &trace);
  if (call.collectives)
    given.communicator->connection.use([&](Transport &transport) {
      static_cast<NcclTransport &>(transport).finish(
          "a traced call", given.stream, Patience(transport.timeout));
    });
  else
    device.synchronize(given.stream);
  trace.report(report, context);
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
