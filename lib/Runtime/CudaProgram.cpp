// Loads a module's PTX and launches its kernels.

#include "CudaProgram.h"
#include "Faults.h"

#include <exception>

using namespace moe::runtime;

static cuda::Handle loadPTX(const char *ptx) {
  char log[8192] = "";
  int options[] = {cuda::JitErrorLog, cuda::JitErrorLogBytes};
  void *values[] = {log, reinterpret_cast<void *>(sizeof(log) - 1)};
  cuda::Handle module;
  if (cuda::Result result = cuda::getDriver().loadModule.unchecked(
          &module, ptx, std::size(options), options, values))
    cuda::failWith(result, "loading the module's PTX", log);
  return module;
}

CudaProgram::CudaProgram(const CudaDevice &device, const Manifest &manifest,
                         const char *ptx)
    : device(device), manifest(manifest) {
  if (device.getComputeCapability() < manifest.computeCapability)
    fail(MoeUnsupported, "the module needs sm_", manifest.computeCapability,
         " or later, but ", device.getInfo().name, " is sm_",
         device.getComputeCapability());

  const cuda::Driver &driver = cuda::getDriver();
  CudaDevice::Scope scope(device);
  module = {loadPTX(ptx), Release{&device, driver.unloadModule.unchecked}};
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
  }
  faults = {device.allocate(sizeof(Faults)),
            Release{&device, driver.free.unchecked}};
  clearFaults();
}

void CudaProgram::Release::operator()(void *resource) const {
  try {
    CudaDevice::Scope scope(*device);
    release(resource);
  } catch (...) {
    // The context is gone, as at exit, and has taken the resource with it.
  }
}

void CudaProgram::launch(void *stream, int64_t kernel, int64_t blocks,
                         const int64_t *arguments, int64_t count) const {
  constexpr int64_t maxParameters = 4096 / sizeof(int64_t);
  const KernelSpec &spec = manifest.kernels.at(kernel);
  if (blocks < 0 || blocks > INT32_MAX || count > maxParameters)
    fail(MoeUnsupported, "kernel '", spec.name, "' needs ", blocks,
         " blocks and ", count, " parameters, but CUDA allows ", INT32_MAX,
         " and ", maxParameters);
  void *parameters[maxParameters];
  for (int64_t i = 0; i < count; ++i)
    parameters[i] = const_cast<int64_t *>(&arguments[i]);
  if (cuda::Result result = cuda::getDriver().launch.unchecked(
          kernels[kernel], blocks, 1, 1, spec.threads, 1, 1, spec.sharedBytes,
          stream, parameters, /*extra=*/nullptr))
    cuda::failWith(result, concat("launching kernel '", spec.name, "' on ",
                                  blocks, " blocks"));
}

struct CudaProgram::Call : MoeAbiCall {
  const CudaProgram *program;
  void *stream;
  /// Exceptions cannot pass through generated code, so they wait here.
  std::exception_ptr failure;
};

void CudaProgram::run(MoeAbiRun *entry, const MoeAbiCall &common,
                      void *stream) const {
  Call call{common, this, stream};
  call.faults = static_cast<MoeAbiFault *>(faults.get());
  call.multiprocessors = device.getMultiprocessors();
  call.launch = [](MoeAbiCall *base, int64_t kernel, int64_t blocks,
                   const MoeAbiTensorMap *, int64_t, const int64_t *arguments,
                   int64_t count) noexcept {
    Call &call = *static_cast<Call *>(base);
    if (call.failure || blocks == 0)
      return;
    try {
      call.program->launch(call.stream, kernel, blocks, arguments, count);
    } catch (...) {
      call.failure = std::current_exception();
    }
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
