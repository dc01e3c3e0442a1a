// An NCCL communicator of our own, whose every wait has a deadline.

#ifndef MOE_RUNTIME_NCCLCOMM_H
#define MOE_RUNTIME_NCCLCOMM_H

#include "CudaDevice.h"
#include "NcclLibrary.h"
#include "Patience.h"
#include "Transport.h"

namespace moe::runtime {

/// Where a rank stands among those that make a communicator.
struct NcclPlace {
  int rank, ranks, gpu;
};

/// It never blocks inside NCCL, so that it can always be aborted. Its device
/// must be current.
class NcclComm {
public:
  /// Joins the ranks that have the same `id`.
  NcclComm(const NcclPlace &place, const nccl::UniqueId &id, double timeout);
  /// Joins the ranks of `parent`, which stays as it is whatever befalls this.
  NcclComm(const NcclPlace &place, nccl::Handle parent, double timeout);
  NcclComm(NcclComm &&other) noexcept;
  /// Aborts it, unless it has ended.
  ~NcclComm();

  /// The most multiprocessors that NCCL's kernels take.
  static int countBlocks(const CudaDevice &device);

  /// Returns once the messages are on `stream`.
  void enqueue(const Messages &messages, void *stream,
               const Patience &patience) const;
  /// Fails, in the name of `work`, if NCCL has met an error.
  void check(std::string_view work) const;

  enum Ending { Destroy, Abort };
  /// Ends it on another thread, which then lets go of `usedByKernels`, and
  /// waits up to `seconds` for that. NCCL waits while a graph that captured it
  /// lives.
  void end(Ending ending, double seconds,
           std::shared_ptr<void> usedByKernels = {}) noexcept;

  /// Enough for `end`, unless NCCL waits for a graph.
  static constexpr double graceSeconds = 3;

  const NcclPlace place;
  const CudaDevice &device;
  /// In seconds.
  const double timeout;

private:
  NcclComm(const NcclPlace &place, double timeout);

  nccl::Handle handle = nullptr;
};

/// Asks `isDone` until it says yes, and gives false if the time runs out first.
template <typename IsDone>
bool poll(const Patience &patience, const IsDone &isDone) {
  for (; !isDone(); patience.pause())
    if (patience.isExhausted())
      return false;
  return true;
}

/// For `work` that the deadline has cut short.
[[noreturn]] void failAsStuck(std::string_view work, double timeout);

} // namespace moe::runtime

#endif // MOE_RUNTIME_NCCLCOMM_H
