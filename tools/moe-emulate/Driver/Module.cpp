// Driver calls that load modules and launch their kernels.

#include "Driver/Device.h"
#include "Machine/Block.h"

#include <cfenv>
#include <cstdio>
#include <cstring>

using namespace moe::emulator;

static void unload(Device &device, void *handle) {
  LoadedModule &loaded = device.context.modules.get(handle);
  for (uint64_t address : loaded.module.allocations)
    device.memory.free(address);
  for (auto &[name, function] : loaded.functions)
    device.context.functions.remove(function);
  device.context.modules.remove(handle);
}

static void *load(Device &device, const char *image) {
  // A program that holds a cubin or a fatbin may have PTX to fall back on.
  for (const char *magic : {"\177ELF", "\x50\xed\x55\xba"})
    if (!std::strncmp(&required(image), magic, 4))
      throw Refusal{Status::NoBinaryForGpu};
  Module module = parseModule(image, device.memory);
  int target = module.target, capability = device.architecture.capability;
  bool isArchSpecific = module.isArchSpecific;
  void *handle = device.context.modules.add({std::move(module)});
  if (isArchSpecific ? target == capability : target <= capability)
    return handle;
  unload(device, handle);
  fail(Status::InvalidPtx, "PTX for sm_", target, isArchSpecific ? "a" : "",
       " cannot run on ", device.architecture.name);
}

MOE_DRIVER_CALL cuModuleLoadData(void **module, const char *image) {
  return serve(Needs::Context,
               [&](Device &device) { required(module) = load(device, image); });
}

MOE_DRIVER_CALL cuModuleLoadDataEx(void **module, const char *image,
                                   unsigned count, const int *options,
                                   void **values) {
  constexpr int errorLog = 5, errorLogSize = 6;
  auto getOption = [&](int option) -> void * {
    const int *found = std::find(options, options + count, option);
    return found == options + count ? nullptr : values[found - options];
  };
  return serve(Needs::Context, [&](Device &device) {
    try {
      required(module) = load(device, image);
    } catch (const Fault &fault) {
      if (auto *log = static_cast<char *>(getOption(errorLog)))
        std::snprintf(log, uint32_t(uintptr_t(getOption(errorLogSize))), "%s",
                      fault.what());
      throw;
    }
  });
}

MOE_DRIVER_CALL cuModuleUnload(void *module) {
  return serve(Needs::Context, [&](Device &device) { unload(device, module); });
}

/// What a block may use without opting in to more.
static constexpr int defaultSharedBytes = 48 << 10;

MOE_DRIVER_CALL cuModuleGetFunction(void **function, void *module,
                                    const char *name) {
  return serve(Needs::Context, [&](Device &device) {
    LoadedModule &loaded = device.context.modules.get(module);
    auto found = loaded.module.kernels.find(&required(name));
    if (found == loaded.module.kernels.end())
      throw Refusal{Status::NotFound};
    const Kernel &kernel = found->second;
    void *&handle = loaded.functions[name];
    if (!handle)
      handle = device.context.functions.add(
          {&kernel, defaultSharedBytes - int(kernel.staticSharedBytes)});
    required(function) = handle;
  });
}

static uint64_t getMaxThreads(const Kernel &kernel) {
  Dim3 limit =
      kernel.maxThreads.value_or(kernel.requiredThreads.value_or(Dim3{1024}));
  return std::min<uint64_t>(limit.count(), 1024);
}

namespace {
/// The values of CUfunction_attribute that the emulator knows.
enum FunctionAttribute {
  MaxThreadsPerBlock = 0,
  SharedSizeBytes = 1,
  LocalSizeBytes = 3,
  MaxDynamicSharedSizeBytes = 8,
  PreferredSharedMemoryCarveout = 9,
};
} // namespace

MOE_DRIVER_CALL cuFuncGetAttribute(int *value, int attribute, void *handle) {
  return serve(Needs::Context, [&](Device &device) {
    const Function &function = device.context.functions.get(handle);
    const std::map<int, int> values = {
        {MaxThreadsPerBlock, getMaxThreads(*function.kernel)},
        {SharedSizeBytes, function.kernel->staticSharedBytes},
        {LocalSizeBytes, function.kernel->localBytes},
        {MaxDynamicSharedSizeBytes, function.maxDynamicSharedBytes}};
    if (!values.contains(attribute))
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    required(value) = values.at(attribute);
  });
}

MOE_DRIVER_CALL cuFuncSetAttribute(void *handle, int attribute, int value) {
  return serve(Needs::Context, [&](Device &device) {
    Function &function = device.context.functions.get(handle);
    if (attribute == PreferredSharedMemoryCarveout)
      return;
    if (attribute != MaxDynamicSharedSizeBytes)
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    int limit = (device.architecture.sharedKiBPerBlock << 10) -
                function.kernel->staticSharedBytes;
    if (value < 0 || value > limit)
      fail(Status::InvalidValue, "kernel '", function.kernel->name,
           "' asks for ", value, " bytes of dynamic shared memory, but ",
           device.architecture.name, " leaves it ", limit);
    function.maxDynamicSharedBytes = value;
  });
}

static void checkLimits(const Launch &launch, const Function &function) {
  const Kernel &kernel = *function.kernel;
  auto refuse = [&](auto... parts) {
    fail(Status::InvalidValue, "kernel '", kernel.name, "': ", parts...);
  };
  auto fits = [](Dim3 size, Dim3 limit) {
    return size.x <= limit.x && size.y <= limit.y && size.z <= limit.z &&
           size.count();
  };
  if (!fits(launch.grid, {INT32_MAX, 65535, 65535}))
    refuse("grid ", launch.grid, " is empty or too large");
  if (!fits(launch.block, {1024, 1024, 64}) ||
      launch.block.count() > getMaxThreads(kernel))
    refuse("block ", launch.block, " is empty or too large; the limit is ",
           getMaxThreads(kernel), " threads");
  if (kernel.requiredThreads && launch.block != *kernel.requiredThreads)
    refuse("block ", launch.block, " is not the required ",
           *kernel.requiredThreads);
  if (launch.dynamicSharedBytes > unsigned(function.maxDynamicSharedBytes))
    refuse(launch.dynamicSharedBytes,
           " bytes of dynamic shared memory exceed the function's limit of ",
           function.maxDynamicSharedBytes);
}

/// `extra` is the other way to pass parameters: tagged pointers to one buffer
/// and to its size.
static std::vector<std::byte> packParameters(const Kernel &kernel,
                                             void **values, void **extra) {
  std::vector<std::byte> bytes(kernel.parameterBytes());
  if (values && extra)
    fail(Status::InvalidValue, "parameters are given in both ways");
  if (!extra) {
    for (Extent parameter : kernel.parameters) {
      const auto *value = static_cast<std::byte *>(required(values));
      std::copy_n(&required(value), parameter.size,
                  bytes.begin() + parameter.offset);
      ++values;
    }
    return bytes;
  }
  constexpr uintptr_t bufferTag = 1, sizeTag = 2;
  std::map<uintptr_t, void *> tagged;
  for (; *extra; extra += 2)
    tagged[uintptr_t(extra[0])] = extra[1];
  size_t size = required(static_cast<size_t *>(tagged[sizeTag]));
  if (size < bytes.size())
    fail(Status::InvalidValue, "kernel '", kernel.name, "' takes ",
         bytes.size(), " bytes of parameters, not ", size);
  std::copy_n(&required(static_cast<std::byte *>(tagged[bufferTag])),
              bytes.size(), bytes.begin());
  return bytes;
}

namespace {
/// Shields a kernel from the host's rounding and flush-to-zero settings.
struct DefaultFloatEnvironment {
  DefaultFloatEnvironment() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved); }
  std::fenv_t saved;
};
} // namespace

MOE_DRIVER_CALL cuLaunchKernel(void *handle, unsigned gridX, unsigned gridY,
                               unsigned gridZ, unsigned blockX, unsigned blockY,
                               unsigned blockZ, unsigned sharedBytes,
                               void *stream, void **parameters, void **extra) {
  return serve(Needs::Context, [&](Device &device) {
    const Function &function = device.context.functions.get(handle);
    device.checkStream(stream);
    Launch launch{function.kernel,
                  {gridX, gridY, gridZ},
                  {blockX, blockY, blockZ},
                  sharedBytes,
                  packParameters(*function.kernel, parameters, extra),
                  device.stepLimit};
    checkLimits(launch, function);
    device.trace("launch ", function.kernel->name, " grid=", launch.grid,
                 " block=", launch.block, " shared=", sharedBytes);
    try {
      DefaultFloatEnvironment environment;
      runGrid(launch, device.memory, device.random);
    } catch (const Fault &fault) {
      // As on a GPU, the launch succeeds and the calls after it fail.
      device.report(fault.what());
      device.context.stickyError = fault.status;
    }
  });
}
