// Puts events around a call's work, and turns them into times.

#include "CudaTrace.h"

#include <map>

using namespace moe::runtime;

CudaTrace::CudaTrace(const CudaDevice &device, void *stream)
    : device(device), stream(stream),
      copiedCounts(device, CudaArena::Pinned, /*initialBytes=*/1 << 16),
      stageStart(mark(stream)) {}

size_t CudaTrace::mark(void *marked) {
  marks.emplace_back(device, /*flags=*/0).record(marked);
  return marks.size() - 1;
}

void CudaTrace::endStage(const char *name, std::span<const int32_t> counts) {
  entries.push_back({{.name = name}, stageStart, mark(stream)});
  stageStart = entries.back().end;
  if (counts.empty())
    return;
  // Later stages may use their memory again.
  void *copy = copiedCounts.take(counts.size_bytes());
  cuda::getDriver().enqueueDownload(copy, const_cast<int32_t *>(counts.data()),
                                    counts.size_bytes(), stream);
  entries.back().event.counts = static_cast<const int32_t *>(copy);
  entries.back().event.numCounts = counts.size();
  skip();
}

void CudaTrace::endMessages(MoeEvent event, size_t start, void *lane) {
  entries.push_back({event, start, mark(lane)});
}

void CudaTrace::report(MoeEventCallback *callback, void *context) const {
  std::multimap<double, MoeEvent> byStart;
  for (auto [event, start, end] : entries) {
    event.start = marks[start].getMillisecondsSince(marks.front());
    event.end = marks[end].getMillisecondsSince(marks.front());
    byStart.emplace(event.start, event);
  }
  for (const auto &[start, event] : byStart)
    callback(context, &event);
}
