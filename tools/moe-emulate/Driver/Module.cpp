// Driver calls that load modules and describe their kernels.

#include "Driver/Driver.h"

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
  int target = module.target,
      capability = device.settings.architecture.capability;
  bool isArchSpecific = module.isArchSpecific;
  void *handle = device.context.modules.add({std::move(module)});
  if (isArchSpecific ? target == capability : target <= capability)
    return handle;
  unload(device, handle);
  fail(Status::InvalidPtx, "PTX for sm_", target, isArchSpecific ? "a" : "",
       " cannot run on ", device.settings.architecture.name);
}

MOE_DRIVER_CALL cuModuleLoadData(void **module, const char *image) {
  return serve([&](Device &device) { required(module) = load(device, image); });
}

MOE_DRIVER_CALL cuModuleLoadDataEx(void **module, const char *image,
                                   unsigned count, const int *options,
                                   void **values) {
  constexpr int errorLog = 5, errorLogSize = 6;
  auto getOption = [&](int option) -> void * {
    const int *found = std::find(options, options + count, option);
    return found == options + count ? nullptr : values[found - options];
  };
  return serve([&](Device &device) {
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
  return serve([&](Device &device) {
    device.drain();
    unload(device, module);
  });
}

/// What a block may use without opting in to more.
static constexpr int defaultSharedBytes = 48 << 10;

MOE_DRIVER_CALL cuModuleGetFunction(void **function, void *module,
                                    const char *name) {
  return serve([&](Device &device) {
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
  return serve([&](Device &device) {
    const Function &function = device.context.functions.get(handle);
    const std::map<int, int> values = {
        {MaxThreadsPerBlock, function.kernel->getMaxThreads()},
        {SharedSizeBytes, function.kernel->staticSharedBytes},
        {LocalSizeBytes, function.kernel->localBytes},
        {MaxDynamicSharedSizeBytes, function.maxDynamicSharedBytes}};
    if (!values.contains(attribute))
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    required(value) = values.at(attribute);
  });
}

MOE_DRIVER_CALL cuFuncSetAttribute(void *handle, int attribute, int value) {
  return serve([&](Device &device) {
    Function &function = device.context.functions.get(handle);
    if (attribute == PreferredSharedMemoryCarveout)
      return;
    if (attribute != MaxDynamicSharedSizeBytes)
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    int limit = (device.settings.architecture.sharedKiBPerBlock << 10) -
                function.kernel->staticSharedBytes;
    if (value < 0 || value > limit)
      fail(Status::InvalidValue, "kernel '", function.kernel->name,
           "' asks for ", value, " bytes of dynamic shared memory, but ",
           device.settings.architecture.name, " leaves it ", limit);
    function.maxDynamicSharedBytes = value;
  });
}
