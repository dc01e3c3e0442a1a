// Prepares a GPU for a timed run.

#ifndef MOE_TOOLS_RUN_CACHEFLUSHER_H
#define MOE_TOOLS_RUN_CACHEFLUSHER_H

#include "Execution.h"

namespace moe {

/// Reads enough memory to replace all of L2, and to keep the GPU busy while the
/// host enqueues a whole call behind it. Writing would leave L2 dirty, and the
/// timed run would pay for the write-back.
class CacheFlusher {
public:
  static llvm::Expected<std::unique_ptr<CacheFlusher>>
  create(const MoeDeviceInfo &device, int gpu, int threads);

  /// Does not wait.
  llvm::Error enqueue();

private:
  Layer reader;
  Bindings bindings;
  std::unique_ptr<Execution> execution;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_CACHEFLUSHER_H
