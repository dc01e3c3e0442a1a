// Driver calls for errors, the devices' properties and their primary contexts.

#include "Driver/Driver.h"

#include <cstdio>

using namespace moe::emulator;

static Status describe(Status status, const char **text, bool wantsName) {
  using enum Status;
  static const std::map<Status, std::pair<const char *, const char *>> texts = {
      {Success, {"CUDA_SUCCESS", "no error"}},
      {InvalidValue, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
      {OutOfMemory, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
      {NotInitialized, {"CUDA_ERROR_NOT_INITIALIZED", "cuInit has not run"}},
      {NoDevice, {"CUDA_ERROR_NO_DEVICE", "no device is visible"}},
      {InvalidDevice, {"CUDA_ERROR_INVALID_DEVICE", "no such device"}},
      {InvalidContext, {"CUDA_ERROR_INVALID_CONTEXT", "invalid context"}},
      {NoBinaryForGpu,
       {"CUDA_ERROR_NO_BINARY_FOR_GPU", "no code that this device can run"}},
      {InvalidPtx, {"CUDA_ERROR_INVALID_PTX", "the PTX was rejected"}},
      {InvalidHandle, {"CUDA_ERROR_INVALID_HANDLE", "invalid handle"}},
      {IllegalState, {"CUDA_ERROR_ILLEGAL_STATE", "wrong state for this call"}},
      {NotFound, {"CUDA_ERROR_NOT_FOUND", "no such symbol"}},
      {NotReady, {"CUDA_ERROR_NOT_READY", "the work has not finished"}},
      {IllegalAddress, {"CUDA_ERROR_ILLEGAL_ADDRESS", "illegal memory access"}},
      {LaunchTimeout, {"CUDA_ERROR_LAUNCH_TIMEOUT", "a kernel hung"}},
      {IllegalInstruction,
       {"CUDA_ERROR_ILLEGAL_INSTRUCTION", "illegal instruction"}},
      {MisalignedAddress,
       {"CUDA_ERROR_MISALIGNED_ADDRESS", "misaligned address"}},
      {LaunchFailed, {"CUDA_ERROR_LAUNCH_FAILED", "a kernel failed"}},
      {NotSupported, {"CUDA_ERROR_NOT_SUPPORTED", "not supported"}},
      {CooperativeLaunchTooLarge,
       {"CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
        "the blocks cannot all be resident"}},
      {CaptureUnsupported,
       {"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        "not allowed during a capture"}},
      {CaptureInvalidated,
       {"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
        "an earlier error ended the capture"}},
      {CaptureMerge,
       {"CUDA_ERROR_STREAM_CAPTURE_MERGE", "two captures would merge"}},
      {CaptureUnmatched,
       {"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED",
        "the capture began on another stream"}},
      {CaptureUnjoined,
       {"CUDA_ERROR_STREAM_CAPTURE_UNJOINED",
        "the capture has a fork that was not joined"}},
      {CaptureIsolation,
       {"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
        "a capture would wait for work outside it"}},
      {CapturedEvent,
       {"CUDA_ERROR_CAPTURED_EVENT", "the event was recorded in a capture"}},
      {CaptureImplicit,
       {"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
        "the default stream would wait for a capture"}}};
  auto found = texts.find(status);
  if (!text)
    return InvalidValue;
  *text = found == texts.end() ? nullptr
          : wantsName          ? found->second.first
                               : found->second.second;
  return *text ? Success : InvalidValue;
}

MOE_DRIVER_CALL cuGetErrorName(Status status, const char **name) {
  return describe(status, name, /*wantsName=*/true);
}

MOE_DRIVER_CALL cuGetErrorString(Status status, const char **text) {
  return describe(status, text, /*wantsName=*/false);
}

MOE_DRIVER_CALL cuInit(unsigned flags) {
  return serve(Needs::Nothing, [&](Driver &driver) {
    if (flags)
      fail(Status::InvalidValue, "the flags must be zero");
    driver.initialize();
  });
}

MOE_DRIVER_CALL cuDriverGetVersion(int *version) {
  return serve(Needs::Nothing, [&](Driver &) { required(version) = 13000; });
}

/// Serves a call that takes a device ordinal.
static Status serveDevice(int ordinal,
                          const std::function<void(Device &)> &body,
                          const char *caller = __builtin_FUNCTION()) {
  auto checked = [&](Driver &driver) { body(driver.getDevice(ordinal)); };
  return serve(Needs::Initialization, checked, caller);
}

MOE_DRIVER_CALL cuDeviceGetCount(int *count) {
  return serve(Needs::Initialization, [&](Driver &driver) {
    required(count) = driver.devices.size();
  });
}

MOE_DRIVER_CALL cuDeviceGet(int *handle, int ordinal) {
  return serveDevice(ordinal, [&](Device &) { required(handle) = ordinal; });
}

MOE_DRIVER_CALL cuDeviceGetName(char *name, int size, int ordinal) {
  return serveDevice(ordinal, [&](Device &device) {
    std::snprintf(
        &required(name), std::max(size, 0), "%s",
        concat("emulated ", device.settings.architecture.name).c_str());
  });
}

MOE_DRIVER_CALL cuDeviceTotalMem_v2(size_t *bytes, int ordinal) {
  return serveDevice(ordinal, [&](Device &device) {
    required(bytes) = device.memory.getCapacity();
  });
}

MOE_DRIVER_CALL cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
  return serveDevice(ordinal, [&](Device &device) {
    const Architecture &arch = device.settings.architecture;
    const std::map<int, int> values = {
        {1, 1024},                             // MAX_THREADS_PER_BLOCK
        {2, 1024},                             // MAX_BLOCK_DIM_X
        {3, 1024},                             // MAX_BLOCK_DIM_Y
        {4, 64},                               // MAX_BLOCK_DIM_Z
        {5, INT32_MAX},                        // MAX_GRID_DIM_X
        {6, 65535},                            // MAX_GRID_DIM_Y
        {7, 65535},                            // MAX_GRID_DIM_Z
        {8, 48 << 10},                         // MAX_SHARED_MEMORY_PER_BLOCK
        {10, warpSize},                        // WARP_SIZE
        {12, 65536},                           // MAX_REGISTERS_PER_BLOCK
        {13, 0},                               // CLOCK_RATE
        {16, device.settings.multiprocessors}, // MULTIPROCESSOR_COUNT
        {36, 0},                               // MEMORY_CLOCK_RATE
        {37, 0},                               // GLOBAL_MEMORY_BUS_WIDTH
        {38, arch.l2MiB << 20},                // L2_CACHE_SIZE
        {39, arch.threadsPerMultiprocessor},   // MAX_THREADS_PER_MULTIPROCESSOR
        {41, 1},                               // UNIFIED_ADDRESSING
        {75, arch.capability / 10},            // COMPUTE_CAPABILITY_MAJOR
        {76, arch.capability % 10},            // COMPUTE_CAPABILITY_MINOR
        {81, (arch.sharedKiBPerBlock + 1) << 10}, // ..._PER_MULTIPROCESSOR
        {82, registersPerMultiprocessor},   // MAX_REGISTERS_PER_MULTIPROCESSOR
        {95, 1},                            // COOPERATIVE_LAUNCH
        {97, arch.sharedKiBPerBlock << 10}, // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        {106, arch.blocksPerMultiprocessor}, // MAX_BLOCKS_PER_MULTIPROCESSOR
    };
    if (!values.contains(attribute))
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    required(value) = values.at(attribute);
  });
}

MOE_DRIVER_CALL cuDevicePrimaryCtxRetain(Context **context, int ordinal) {
  return serveDevice(ordinal, [&](Device &device) {
    required(context) = &device.context;
    ++device.retainCount;
  });
}

MOE_DRIVER_CALL cuDevicePrimaryCtxRelease_v2(int ordinal) {
  return serveDevice(ordinal, [&](Device &device) { device.release(); });
}

static Device *findDevice(Driver &driver, const Context *context) {
  for (Device &device : driver.devices)
    if (context == &device.context)
      return &device;
  fail(Status::InvalidContext, "invalid context handle");
}

MOE_DRIVER_CALL cuCtxGetCurrent(Context **context) {
  return serve(Needs::Initialization, [&](Driver &) {
    required(context) = getContextStack().empty()
                            ? nullptr
                            : &getContextStack().back()->context;
  });
}

MOE_DRIVER_CALL cuCtxSetCurrent(Context *context) {
  return serve(Needs::Initialization, [&](Driver &driver) {
    Device *device = context ? findDevice(driver, context) : nullptr;
    if (!getContextStack().empty())
      getContextStack().pop_back();
    if (device)
      getContextStack().push_back(device);
  });
}

MOE_DRIVER_CALL cuCtxPushCurrent_v2(Context *context) {
  return serve(Needs::Initialization, [&](Driver &driver) {
    getContextStack().push_back(findDevice(driver, context));
  });
}

MOE_DRIVER_CALL cuCtxPopCurrent_v2(Context **context) {
  return serve(Needs::Initialization, [&](Driver &) {
    if (getContextStack().empty())
      fail(Status::InvalidContext, "the thread has no current context");
    if (context)
      *context = &getContextStack().back()->context;
    getContextStack().pop_back();
  });
}

MOE_DRIVER_CALL cuCtxGetDevice(int *ordinal) {
  return serve(Needs::Initialization, [&](Driver &) {
    if (getContextStack().empty())
      throw Refusal{Status::InvalidContext};
    required(ordinal) = getContextStack().back()->ordinal;
  });
}

MOE_DRIVER_CALL cuCtxSynchronize() {
  return serve([](Device &device) {
    device.synchronize();
    device.trace("sync context");
  });
}
