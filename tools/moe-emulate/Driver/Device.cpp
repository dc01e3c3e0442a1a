// Sets the device up from the environment, and wraps every driver call.

#include "Driver/Device.h"

#include <cstdio>
#include <fstream>
#include <mutex>

namespace moe::emulator {

static const char *getSetting(const char *name) {
  const char *value = std::getenv(name);
  if (!value)
    fail(Status::NotInitialized, "run this program under moe-emulate");
  return value;
}

Device::Device()
    : architecture(required(findArchitecture(getSetting(archVariable)))),
      stepLimit(std::stoull(getSetting(stepLimitVariable))),
      memory(uint64_t(architecture.memoryGiB) << 30),
      random(std::stoull(getSetting(seedVariable))),
      tracePath(getSetting(traceVariable)),
      faultsPath(getSetting(faultsVariable)) {}

void Device::appendLine(const std::string &path, const std::string &line) {
  std::ofstream(path, std::ios::app) << line + "\n";
}

void Device::report(const std::string &message) const {
  std::fprintf(stderr, "moe-emulate: %s\n", message.c_str());
  appendLine(faultsPath, message);
}

void Device::checkStream(void *stream) {
  // Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD are always there.
  if (reinterpret_cast<uintptr_t>(stream) > 2)
    context.streams.get(stream);
}

std::vector<Context *> &getContextStack() {
  // Never destroyed: programs call the driver from their static destructors.
  thread_local auto *stack = new std::vector<Context *>;
  return *stack;
}

static void checkNeeds(const Device &device, Needs needs) {
  if (needs != Needs::Nothing && !device.isInitialized)
    throw Refusal{Status::NotInitialized};
  if (needs != Needs::Context)
    return;
  if (getContextStack().empty() || !device.retainCount)
    fail(Status::InvalidContext, "the thread has no live current context");
  if (device.context.stickyError != Status::Success)
    throw Refusal{device.context.stickyError};
}

Status serve(Needs needs, const std::function<void(Device &)> &body,
             const char *caller) {
  static std::mutex mutex;
  static Device *device = nullptr;
  std::lock_guard lock(mutex);
  try {
    if (!device)
      device = new Device;
    checkNeeds(*device, needs);
    body(*device);
    return Status::Success;
  } catch (const Refusal &refusal) {
    return refusal.status;
  } catch (const std::bad_alloc &) {
    return Status::OutOfMemory;
  } catch (const Fault &fault) {
    if (device)
      device->report(concat(caller, ": ", fault.what()));
    else
      std::fprintf(stderr, "moe-emulate: %s\n", fault.what());
    return fault.status;
  }
}

} // namespace moe::emulator
