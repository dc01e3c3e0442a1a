// The part of the CUDA driver's API that the runtime uses. It is declared here
// and found at run time, so that neither building nor the CPU path needs CUDA.

#ifndef MOE_RUNTIME_CUDADRIVER_H
#define MOE_RUNTIME_CUDADRIVER_H

#include "Error.h"

namespace moe::runtime::cuda {

using Result = int;
/// A context, module, function, stream or event.
using Handle = void *;
/// The driver's CUdeviceptr is an integer of the same size.
using Address = void *;

enum : int {
  Success = 0,
  ErrorOutOfMemory = 2,
  ErrorNoDevice = 100,
  DeviceMultiprocessors = 16,
  DeviceCapabilityMajor = 75,
  DeviceCapabilityMinor = 76,
  FunctionMaxDynamicSharedBytes = 8,
  JitErrorLog = 5,
  JitErrorLogBytes = 6,
};

// X(member, symbol, parameters...)
#define MOE_CUDA_FUNCTIONS(X)                                                  \
  X(getErrorName, cuGetErrorName, Result, const char **)                       \
  X(getErrorString, cuGetErrorString, Result, const char **)                   \
  X(init, cuInit, unsigned)                                                    \
  X(countDevices, cuDeviceGetCount, int *)                                     \
  X(getDevice, cuDeviceGet, int *, int)                                        \
  X(getDeviceName, cuDeviceGetName, char *, int, int)                          \
  X(getDeviceAttribute, cuDeviceGetAttribute, int *, int, int)                 \
  X(retainPrimaryContext, cuDevicePrimaryCtxRetain, Handle *, int)             \
  X(pushContext, cuCtxPushCurrent_v2, Handle)                                  \
  X(popContext, cuCtxPopCurrent_v2, Handle *)                                  \
  X(loadModule, cuModuleLoadDataEx, Handle *, const void *, unsigned, int *,   \
    void **)                                                                   \
  X(unloadModule, cuModuleUnload, Handle)                                      \
  X(getFunction, cuModuleGetFunction, Handle *, Handle, const char *)          \
  X(setFunctionAttribute, cuFuncSetAttribute, Handle, int, int)                \
  X(launch, cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned,    \
    unsigned, unsigned, unsigned, Handle, void **, void **)                    \
  X(getMemoryInfo, cuMemGetInfo_v2, size_t *, size_t *)                        \
  X(allocate, cuMemAlloc_v2, Address *, size_t)                                \
  X(free, cuMemFree_v2, Address)                                               \
  X(upload, cuMemcpyHtoD_v2, Address, const void *, size_t)                    \
  X(download, cuMemcpyDtoH_v2, void *, Address, size_t)                        \
  X(synchronizeStream, cuStreamSynchronize, Handle)                            \
  X(createEvent, cuEventCreate, Handle *, unsigned)                            \
  X(destroyEvent, cuEventDestroy_v2, Handle)                                   \
  X(recordEvent, cuEventRecord, Handle, Handle)                                \
  X(synchronizeEvent, cuEventSynchronize, Handle)                              \
  X(getElapsedTime, cuEventElapsedTime, float *, Handle, Handle)

/// Throws what the driver has to say about `result`, which `call` returned.
[[noreturn]] void failWith(Result result, std::string_view call,
                           std::string_view details = {});

/// A function of the driver. Calling it throws if it fails.
template <typename... Parameters>
struct Entry {
  void operator()(Parameters... arguments) const {
    if (Result result = unchecked(arguments...))
      failWith(result, symbol);
  }

  const char *symbol;
  Result (*unchecked)(Parameters...);
};

struct Driver {
#define MOE_DECLARE(member, symbol, ...) Entry<__VA_ARGS__> member{#symbol};
  MOE_CUDA_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE
};

/// Opens the driver on first use, or fails for the lack of one.
const Driver &getDriver();

} // namespace moe::runtime::cuda

#endif // MOE_RUNTIME_CUDADRIVER_H
