// Moves messages between GPUs, on streams beside that of the kernels.

#ifndef MOE_RUNTIME_NCCLTRANSPORT_H
#define MOE_RUNTIME_NCCLTRANSPORT_H

#include "CudaCall.h"
#include "NcclComm.h"

#include <array>

namespace moe::runtime {

class NcclTransport final : public Transport {
public:
  /// Also connects every pair of ranks, which a capture could not.
  static std::unique_ptr<Transport> create(NcclComm &&comm);

  ~NcclTransport() override;

  void exchange(const Messages &messages) override;
  void gather(const char *name, std::span<std::byte> table,
              std::span<const Insert> inserts, void *stream) override;
  void write(void *memory, std::span<const std::byte> bytes,
             void *stream) override;
  void start(size_t group, int lane, const Messages &messages,
             void *stream) override;
  void wait(size_t group, void *stream) override;
  void abort() noexcept override;
  bool isCapturing(void *stream) const override;

  /// Names the call that the next `start`s and `wait`s belong to.
  void serve(CudaCall &served) { call = &served; }

  /// Notes that `stream` ends with work that needs the other ranks, so that it
  /// is named if it gets stuck. Fails if earlier work has.
  void watch(std::string_view name, void *stream);
  /// Waits for `stream` and all that is watched.
  void finish(std::string_view name, void *stream, const Patience &patience);

private:
  struct Resources;

  explicit NcclTransport(NcclComm &&comm);

  /// Forgets the watched work that has ended, and fails if NCCL has.
  void dropEnded();
  /// Waits until at most `most` pieces of watched work are left.
  void drainTo(size_t most, const Patience &patience);
  void enqueue(const Messages &messages, void *lane, const Patience &patience);
  void setOpenGroups(size_t count);

  NcclComm comm;
  /// Null after `abort`.
  std::shared_ptr<Resources> resources;
  CudaCall *call = nullptr;
  /// Of the present call: the groups that it has yet to wait for, the lanes
  /// that they may be on, and its stream.
  size_t openGroups = 0;
  std::array<bool, 2> isForked{};
  void *callStream = nullptr;
  bool wasCaptured = false;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_NCCLTRANSPORT_H
