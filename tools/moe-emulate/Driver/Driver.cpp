// Sets the devices up from the environment, and wraps every call.

#include "Driver/Driver.h"

#include <cstdio>
#include <fstream>
#include <numeric>

namespace moe::emulator {

static const char *getSetting(const char *name) {
  const char *value = std::getenv(name);
  if (!value)
    fail(Status::NotInitialized, "run this program under moe-emulate");
  return value;
}

Driver::Driver()
    : settings{required(findArchitecture(getSetting(archVariable))),
               std::stoi(getSetting(multiprocessorsVariable)),
               findCompletion(getSetting(completionVariable)).value(),
               std::stoull(getSetting(stepLimitVariable))},
      seed(std::stoull(getSetting(seedVariable))),
      gpus(std::stoi(getSetting(gpusVariable))),
      tracePath(getSetting(traceVariable)),
      faultsPath(getSetting(faultsVariable)) {}

static void appendLine(const std::string &path, const std::string &line) {
  std::ofstream(path, std::ios::app) << line + "\n";
}

void Driver::report(const std::string &message) const {
  std::fprintf(stderr, "moe-emulate: %s\n", message.c_str());
  appendLine(faultsPath, message);
}

void Driver::trace(const std::string &line, unsigned gpu) const {
  if (!tracePath.empty())
    appendLine(tracePath, gpus > 1 ? concat(line, " gpu=", gpu) : line);
}

/// As in CUDA, the list ends at its first entry that names no GPU.
static std::vector<unsigned> findVisibleGpus(unsigned gpus) {
  std::vector<unsigned> visible;
  const char *setting = std::getenv(visibleGpusVariable);
  if (!setting) {
    visible.resize(gpus);
    std::iota(visible.begin(), visible.end(), 0);
    return visible;
  }
  std::istringstream list(setting);
  for (unsigned gpu; list >> gpu && gpu < gpus; list.ignore()) {
    if (std::ranges::count(visible, gpu))
      return {};
    visible.push_back(gpu);
  }
  return visible;
}

void Driver::initialize() {
  if (devices.empty())
    for (unsigned gpu : findVisibleGpus(gpus))
      devices.emplace_back(*this, devices.size(), gpu);
  if (devices.empty())
    throw Refusal{Status::NoDevice};
}

Device &Driver::getDevice(int ordinal) {
  if (size_t(ordinal) >= devices.size())
    throw Refusal{Status::InvalidDevice};
  return devices[ordinal];
}

std::vector<Device *> &getContextStack() {
  // Never destroyed: programs call the driver from their static destructors.
  thread_local auto *stack = new std::vector<Device *>;
  return *stack;
}

Status serve(Needs needs, const std::function<void(Driver &)> &body,
             const char *caller) {
  static Driver *driver = nullptr;
  std::lock_guard lock(Driver::mutex);
  try {
    if (!driver)
      driver = new Driver;
    if (needs == Needs::Initialization && driver->devices.empty())
      return Status::NotInitialized;
    body(*driver);
    return Status::Success;
  } catch (const Refusal &refusal) {
    return refusal.status;
  } catch (const std::bad_alloc &) {
    return Status::OutOfMemory;
  } catch (const Fault &fault) {
    if (driver)
      driver->report(concat(caller, ": ", fault.what()));
    else
      std::fprintf(stderr, "moe-emulate: %s\n", fault.what());
    return fault.status;
  }
}

Status serve(const std::function<void(Device &)> &body, const char *caller) {
  auto onCurrent = [&](Driver &) {
    if (getContextStack().empty() || !getContextStack().back()->retainCount)
      fail(Status::InvalidContext, "the thread has no live current context");
    Device &device = *getContextStack().back();
    device.checkHealth();
    body(device);
  };
  return serve(Needs::Initialization, onCurrent, caller);
}

} // namespace moe::emulator
