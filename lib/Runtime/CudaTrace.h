// Records, by events, when a call's stages and messages ran on a GPU.

#ifndef MOE_RUNTIME_CUDATRACE_H
#define MOE_RUNTIME_CUDATRACE_H

#include "CudaDevice.h"

#include <span>

namespace moe::runtime {

/// The device must be current.
class CudaTrace {
public:
  /// Time starts where `stream`, that of the stages, now ends.
  CudaTrace(const CudaDevice &device, void *stream);

  /// Marks the point where `stream` now ends.
  size_t mark(void *stream);

  /// The next stage starts here, and not where the last one ended.
  void skip() { stageStart = mark(stream); }
  /// `counts` are on the device.
  void endStage(const char *name, std::span<const int32_t> counts);
  /// Adds messages that `lane` has been given since the mark `start`.
  void endMessages(MoeEvent event, size_t start, void *lane);

  /// The stream must have ended.
  void report(MoeEventCallback *callback, void *context) const;

private:
  struct Entry {
    MoeEvent event;
    size_t start, end;
  };

  const CudaDevice &device;
  void *stream;
  CudaArena copiedCounts;
  std::vector<CudaEvent> marks;
  std::vector<Entry> entries;
  size_t stageStart;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDATRACE_H
