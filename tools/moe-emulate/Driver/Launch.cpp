// Driver calls that launch kernels.

#include "Driver/Driver.h"

#include <cfenv>

using namespace moe::emulator;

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
      launch.block.count() > kernel.getMaxThreads())
    refuse("block ", launch.block, " is empty or too large; the limit is ",
           kernel.getMaxThreads(), " threads");
  if (kernel.requiredThreads && launch.block != *kernel.requiredThreads)
    refuse("block ", launch.block, " is not the required ",
           *kernel.requiredThreads);
  if (kernel.setsRegisters && !kernel.maxThreads && !kernel.requiredThreads)
    refuse("setmaxnreg needs .maxntid or .reqntid, or ptxas ignores it");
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

/// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  enum { Ignore = 0, Cooperative = 2, ProgrammaticStreamSerialization = 6 };
  int id;
  alignas(8) int value;
  char rest[60];
};
struct LaunchConfig {
  Dim3 grid, block;
  unsigned sharedBytes;
  void *stream;
  const LaunchAttribute *attributes;
  unsigned attributeCount;
};
} // namespace

static void applyAttributes(Launch &launch, const LaunchConfig &config,
                            const Settings &settings) {
  for (unsigned i = 0; i < config.attributeCount; ++i) {
    const LaunchAttribute &attribute = (&required(config.attributes))[i];
    if (attribute.id == LaunchAttribute::Cooperative)
      launch.isCooperative = attribute.value;
    else if (attribute.id == LaunchAttribute::ProgrammaticStreamSerialization)
      launch.mayStartEarly = attribute.value;
    else if (attribute.id != LaunchAttribute::Ignore)
      fail(Status::NotSupported, "launch attribute ", attribute.id,
           " is not emulated");
  }
  if (launch.mayStartEarly && settings.architecture.capability < 90)
    fail(Status::NotSupported, "programmatic dependent launch needs sm_90");
  uint64_t room = launch.countResidentBlocks(settings);
  if (!room)
    fail(Status::InvalidValue, "kernel '", launch.kernel->name,
         "': a block needs more than a multiprocessor has");
  if (launch.isCooperative && launch.grid.count() > room)
    fail(Status::CooperativeLaunchTooLarge, "kernel '", launch.kernel->name,
         "': the cooperative grid has ", launch.grid.count(),
         " blocks, but only ", room, " can be resident");
}

static void enqueue(Device &device, const LaunchConfig &config, void *handle,
                    void **parameters, void **extra) {
  const Function &function = device.context.functions.get(handle);
  Launch launch{function.kernel, config.grid, config.block, config.sharedBytes,
                packParameters(*function.kernel, parameters, extra)};
  checkLimits(launch, function);
  applyAttributes(launch, config, device.settings);
  const std::string &name = launch.kernel->name;
  Work work{.name = concat("kernel '", name, "'"), .isKernel = true};
  work.trace = {concat("launch ", name, " grid=", launch.grid, " block=",
                       launch.block, " shared=", launch.dynamicSharedBytes,
                       launch.isCooperative ? " cooperative" : "",
                       launch.mayStartEarly ? " dependent" : "")};
  work.run = [&device, handle, launch](Effects &effects,
                                       RunningKernels &running) mutable {
    device.context.functions.get(handle); // A graph may outlive its module.
    DefaultFloatEnvironment environment;
    Grid(launch, device.settings, device.memory, device.random, running,
         effects)
        .run();
    return true;
  };
  device.enqueue(device.getStream(config.stream), std::move(work));
}

MOE_DRIVER_CALL cuLaunchKernelEx(const LaunchConfig *config, void *function,
                                 void **parameters, void **extra) {
  return serve([&](Device &device) {
    enqueue(device, required(config), function, parameters, extra);
  });
}

MOE_DRIVER_CALL cuLaunchKernel(void *function, unsigned gridX, unsigned gridY,
                               unsigned gridZ, unsigned blockX, unsigned blockY,
                               unsigned blockZ, unsigned sharedBytes,
                               void *stream, void **parameters, void **extra) {
  LaunchConfig config{
      {gridX, gridY, gridZ}, {blockX, blockY, blockZ}, sharedBytes, stream};
  return serve([&](Device &device) {
    enqueue(device, config, function, parameters, extra);
  });
}
