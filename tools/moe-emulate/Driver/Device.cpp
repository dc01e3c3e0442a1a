// Turns a device's streams, events and captures into ordered work.

#include "Driver/Driver.h"

#include <utility>

namespace moe::emulator {

void Capture::invalidate(Status status, const char *cause) {
  isInvalidated = true;
  fail(status, cause, " invalidates a stream capture");
}

Device::Device(Driver &driver, int ordinal, unsigned gpu)
    : driver(driver), settings(driver.settings), ordinal(ordinal), gpu(gpu),
      memory(uint64_t(settings.architecture.memoryGiB) << 30, gpu),
      random(driver.seed) {}

void Device::traceLine(const std::string &line) const {
  driver.trace(line, gpu);
}

std::byte *Device::locate(uint64_t address, uint64_t size) const {
  if (driver.pinned.holds(address, size))
    return reinterpret_cast<std::byte *>(address);
  try {
    return memory.access(address, size);
  } catch (const Fault &fault) {
    throw Fault(Status::InvalidValue, fault.what());
  }
}

Stream &Device::findStream(void *handle) {
  constexpr uintptr_t legacy = 1, perThread = 2;
  auto number = reinterpret_cast<uintptr_t>(handle);
  return number <= legacy      ? context.legacyStream
         : number == perThread ? context.perThreadStream
                               : context.streams.get(handle);
}

static void checkPolled(const Stream &stream) {
  if (stream.unpolledGroups)
    fail(Status::IllegalState,
         "out of order: an NCCL group may not have reached this stream yet; "
         "after ncclInProgress, poll ncclCommGetAsyncError to success");
}

Stream &Device::getStream(void *handle) {
  Stream &stream = findStream(handle);
  checkPolled(stream);
  if (&stream == &context.legacyStream)
    forEachStream([](Stream &other) {
      if (other.branch.capture && other.isBlocking)
        other.branch.capture->invalidate(Status::CaptureImplicit,
                                         "using the default stream");
    });
  return stream;
}

Frontier &Device::getFrontier(Stream &stream) {
  if (&stream == &context.legacyStream)
    forEachStream([&](Stream &other) {
      if (other.isBlocking)
        stream.frontier.join(other.frontier);
    });
  else if (stream.isBlocking)
    stream.frontier.join(context.legacyStream.frontier);
  return stream.frontier;
}

LaneId Device::getLane(Stream &stream, size_t branch) {
  while (stream.lanes.size() <= branch)
    stream.lanes.push_back(scheduler.addLane());
  return stream.lanes[branch];
}

void Device::submit(LaneId lane, Frontier &point, Work work) {
  if (context.stickyError != Status::Success)
    return;
  for (const std::string &line : work.trace)
    traceLine(line);
  hasEnqueuedSinceQuery = true;
  scheduler.enqueue(lane, point, std::move(work));
  if (!communicators)
    scheduler.want(point);
  advance();
}

void Device::enqueue(Stream &stream, Work work) {
  auto &[capture, lane, frontier] = stream.branch;
  if (!capture)
    return submit(getLane(stream, 0), getFrontier(stream), std::move(work));
  if (capture->isInvalidated)
    throw Refusal{Status::CaptureInvalidated};
  ++frontier.counts[lane];
  capture->graph.push_back({std::move(work), lane, frontier});
}

void Device::enqueue(Stream &stream, const Graph &graph) {
  if (stream.branch.capture)
    stream.branch.capture->invalidate(Status::CaptureUnsupported,
                                      "launching a graph");
  trace("graph ", std::ranges::count_if(graph, [](const Operation &node) {
          return !node.work.name.empty();
        }));
  // The empty work at each end keeps kernels from overlapping those outside.
  enqueue(stream, Work());
  std::map<LaneId, std::vector<Frontier>> launched;
  for (const Operation &node : graph) {
    Frontier point = stream.frontier;
    for (auto [lane, count] : node.frontier.counts)
      if (uint64_t before = count - (lane == node.lane))
        point.join(launched[lane][before - 1]);
    submit(getLane(stream, node.lane), point, node.work);
    launched[node.lane].push_back(std::move(point));
  }
  for (const auto &[lane, points] : launched)
    stream.frontier.join(points.back());
  enqueue(stream, Work());
}

Mark Device::mark(Stream &stream) {
  if (stream.branch.capture)
    return {stream.branch.frontier, stream.branch.capture};
  return {getFrontier(stream)};
}

void Device::enqueueWait(Stream &stream, const Mark &mark) {
  Branch &branch = stream.branch;
  if (!mark.capture) {
    if (branch.capture)
      branch.capture->invalidate(Status::CaptureIsolation,
                                 "waiting for work outside it");
    return stream.frontier.join(mark.frontier);
  }
  std::shared_ptr<Capture> capture = mark.capture->lock();
  if (!capture)
    fail(Status::CapturedEvent, "the event is of a capture that has ended");
  if (&stream == &context.legacyStream)
    capture->invalidate(Status::CaptureImplicit, "joining the default stream");
  if (!branch.capture)
    branch = {capture, capture->lanes++};
  if (branch.capture != capture)
    branch.capture->invalidate(Status::CaptureMerge, "waiting for another");
  branch.frontier.join(mark.frontier);
}

void Device::advance() {
  try {
    scheduler.advance();
  } catch (const Fault &fault) {
    // As on a GPU, the call that enqueued it succeeds and later ones fail.
    stop(fault);
  }
  driver.wakeWaiters();
}

void Device::stop(const Fault &fault) {
  driver.report(fault.what());
  context.stickyError = fault.status;
  scheduler.cancel();
}

bool Device::reaches(const Frontier &point) {
  if (!hasFinished(point)) {
    scheduler.want(point);
    advance();
  }
  return hasFinished(point);
}

void Device::observe(const Frontier &point) {
  try {
    scheduler.observe(point);
  } catch (const Fault &fault) {
    stop(fault);
  }
  checkHealth();
}

void Device::query(Frontier point) {
  // A glance that happened to succeed would order all later work, and so hide a
  // missing wait. Only a host that keeps asking learns the truth.
  constexpr unsigned mostStalled = 200;
  if (communicators && settings.completion != Completion::Early &&
      !scheduler.isObserved(point)) {
    if (std::exchange(hasEnqueuedSinceQuery, false) &&
        ++stalledQueries < mostStalled)
      throw Refusal{Status::NotReady};
    stalledQueries = 0;
  }
  if (!reaches(point) &&
      !driver.waitBriefly([&] { return hasFinished(point); }))
    throw Refusal{Status::NotReady};
  observe(point);
}

void Device::waitFor(Frontier point) {
  if (!reaches(point))
    driver.waitUntil([&] { return hasFinished(point); });
  observe(point);
}

Frontier Device::getEnd(Stream &stream) {
  if (stream.branch.capture)
    stream.branch.capture->invalidate(Status::CaptureUnsupported,
                                      "waiting for the stream");
  return getFrontier(stream);
}

void Device::synchronize() {
  forEachStream([&](Stream &stream) {
    checkPolled(stream);
    getEnd(stream);
  });
  drain();
}

void Device::checkNoCapture() {
  forEachStream([](Stream &stream) {
    Capture *capture = stream.branch.capture.get();
    if (capture && capture->mode != Capture::Relaxed &&
        (capture->mode == Capture::Global ||
         capture->thread == std::this_thread::get_id()))
      capture->invalidate(Status::CaptureUnsupported, "this synchronous call");
  });
}

void Device::checkHealth() const {
  if (context.stickyError != Status::Success)
    throw Refusal{context.stickyError};
}

void Device::release() {
  if (!retainCount)
    fail(Status::InvalidContext, "the context has not been retained");
  if (--retainCount)
    return;
  scheduler.cancel();
  context = Context();
  memory.freeAll();
}

} // namespace moe::emulator
