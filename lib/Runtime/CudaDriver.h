// The part of the CUDA driver's API that the runtime uses. It is declared here
// and found at run time, so that neither building nor the CPU path needs CUDA.

#ifndef MOE_RUNTIME_CUDADRIVER_H
#define MOE_RUNTIME_CUDADRIVER_H

#include "Error.h"

namespace moe::runtime::cuda {

using Result = int;
/// A context, module, function, stream, event or graph.
using Handle = void *;
/// The driver's CUdeviceptr is an integer of the same size.
using Address = void *;

enum : int {
  Success = 0,
  ErrorOutOfMemory = 2,
  ErrorNoDevice = 100,
  ErrorUnsupportedPTXVersion = 222,
  ErrorNotReady = 600,
  DeviceMultiprocessors = 16,
  DeviceL2Bytes = 38,
  DeviceCapabilityMajor = 75,
  DeviceCapabilityMinor = 76,
  FunctionMaxDynamicSharedBytes = 8,
  FunctionSharedPercent = 9,
  JitErrorLog = 5,
  JitErrorLogBytes = 6,
  LaunchCooperative = 2,
  LaunchProgrammaticSerialization = 6,
  MapUInt16 = 1,
  MapUInt32 = 2,
  MapInterleaveNone = 0,
  MapSwizzle128 = 3,
  MapPromote256 = 3,
  MapFillZeros = 0,
  StreamNonBlocking = 1,
  EventWithoutTime = 2,
  CaptureThreadLocal = 1,
  NotCapturing = 0,
};

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

/// One whose value is an int. Other values take up to 64 bytes.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], sharedBytes;
  Handle stream;
  const LaunchAttribute *attributes;
  unsigned numAttributes;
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
  X(fillBytes, cuMemsetD8_v2, Address, unsigned char, size_t)                  \
  X(enqueueFill, cuMemsetD32Async, Address, unsigned, size_t, Handle)          \
  X(allocatePinned, cuMemAllocHost_v2, void **, size_t)                        \
  X(freePinned, cuMemFreeHost, void *)                                         \
  X(enqueueUpload, cuMemcpyHtoDAsync_v2, Address, const void *, size_t,        \
    Handle)                                                                    \
  X(enqueueDownload, cuMemcpyDtoHAsync_v2, void *, Address, size_t, Handle)    \
  X(enqueueCopy, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)       \
  X(createRankedStream, cuStreamCreateWithPriority, Handle *, unsigned, int)   \
  X(enqueueWait, cuStreamWaitEvent, Handle, Handle, unsigned)                  \
  X(getCaptureStatus, cuStreamIsCapturing, Handle, int *)                      \
  X(createStream, cuStreamCreate, Handle *, unsigned)                          \
  X(destroyStream, cuStreamDestroy_v2, Handle)                                 \
  X(synchronizeStream, cuStreamSynchronize, Handle)                            \
  X(createEvent, cuEventCreate, Handle *, unsigned)                            \
  X(destroyEvent, cuEventDestroy_v2, Handle)                                   \
  X(recordEvent, cuEventRecord, Handle, Handle)                                \
  X(queryEvent, cuEventQuery, Handle)                                          \
  X(synchronizeEvent, cuEventSynchronize, Handle)                              \
  X(getElapsedTime, cuEventElapsedTime, float *, Handle, Handle)

// Only Hopper's kernels and graphs need these, so a driver may lack them.
#define MOE_CUDA_OPTIONAL_FUNCTIONS(X)                                         \
  X(launchWithAttributes, cuLaunchKernelEx, const LaunchConfig *, Handle,      \
    void **, void **)                                                          \
  X(encodeTensorMap, cuTensorMapEncodeTiled, TensorMap *, int, uint32_t,       \
    void *, const uint64_t *, const uint64_t *, const uint32_t *,              \
    const uint32_t *, int, int, int, int)                                      \
  X(beginCapture, cuStreamBeginCapture_v2, Handle, int)                        \
  X(endCapture, cuStreamEndCapture, Handle, Handle *)                          \
  X(destroyGraph, cuGraphDestroy, Handle)                                      \
  X(instantiateGraph, cuGraphInstantiateWithFlags, Handle *, Handle,           \
    unsigned long long)                                                        \
  X(destroyInstance, cuGraphExecDestroy, Handle)                               \
  X(launchInstance, cuGraphLaunch, Handle, Handle)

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

  /// Fails if the driver lacks the function. `advice` ends the message.
  void require(std::string_view advice = {}) const {
    if (!unchecked)
      fail(MoeUnsupported, "the NVIDIA driver is too old: it has no ", symbol,
           advice);
  }

  const char *symbol;
  Result (*unchecked)(Parameters...);
};

struct Driver {
#define MOE_DECLARE(member, symbol, ...) Entry<__VA_ARGS__> member{#symbol};
  MOE_CUDA_FUNCTIONS(MOE_DECLARE)
  MOE_CUDA_OPTIONAL_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE
};

/// Opens the driver on first use, or fails for the lack of one.
const Driver &getDriver();

} // namespace moe::runtime::cuda

#endif // MOE_RUNTIME_CUDADRIVER_H
