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
    : settings{required(findArchitecture(getSetting(archVariable))),
               std::stoi(getSetting(multiprocessorsVariable)),
               findCompletion(getSetting(completionVariable)).value(),
               std::stoull(getSetting(stepLimitVariable))},
      memory(uint64_t(settings.architecture.memoryGiB) << 30),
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

template <typename Visit>
static void forEachStream(Context &context, Visit visit) {
  visit(context.legacyStream);
  visit(context.perThreadStream);
  for (auto &[handle, stream] : context.streams)
    visit(stream);
}

[[noreturn]] static void invalidate(Capture &capture, Status status,
                                    const char *cause) {
  capture.isInvalidated = true;
  fail(status, cause, " invalidates a stream capture");
}

Stream &Device::getStream(void *handle) {
  constexpr uintptr_t legacy = 1, perThread = 2;
  auto number = reinterpret_cast<uintptr_t>(handle);
  if (number > legacy)
    return number == perThread ? context.perThreadStream
                               : context.streams.get(handle);
  forEachStream(context, [](Stream &stream) {
    if (stream.capture && stream.isBlocking)
      invalidate(*stream.capture, Status::CaptureImplicit,
                 "using the default stream");
  });
  return context.legacyStream;
}

void Device::enqueue(void *handle, Work work) {
  Stream &stream = getStream(handle);
  if (!stream.capture)
    return work(*this, stream);
  if (stream.capture->isInvalidated)
    throw Refusal{Status::CaptureInvalidated};
  stream.capture->graph.push_back(std::move(work));
}

void Device::synchronize(Stream &stream) {
  if (stream.capture)
    invalidate(*stream.capture, Status::CaptureUnsupported,
               "waiting for the stream");
  stream.running.clear();
}

void Device::synchronize() {
  forEachStream(context, [&](Stream &stream) { synchronize(stream); });
}

void Device::checkNoCapture() {
  forEachStream(context, [](Stream &stream) {
    std::optional<Capture> &capture = stream.capture;
    if (capture && capture->mode != Capture::Relaxed &&
        (capture->mode == Capture::Global ||
         capture->thread == std::this_thread::get_id()))
      invalidate(*capture, Status::CaptureUnsupported, "this synchronous call");
  });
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
