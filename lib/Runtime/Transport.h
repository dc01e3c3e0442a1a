// How bytes get from one rank to another. What they mean is decided elsewhere.

#ifndef MOE_RUNTIME_TRANSPORT_H
#define MOE_RUNTIME_TRANSPORT_H

#include "moe-c/Communicator.h"

#include <cstddef>
#include <span>

namespace moe::runtime {

/// Messages that move at once. None is empty. Those between two ranks pair up
/// in order, and those of a rank to itself are known to pair up.
struct Messages {
  /// What errors and traces call them. It is static, or lives in the module.
  const char *name;
  std::span<const MoeMessage> sends, receives;
};

/// Bytes in the memory that kernels run on, and their place in a message.
struct Insert {
  size_t offset;
  const void *data;
  size_t bytes;
};

/// One thread at a time calls a transport. No method blocks for longer than
/// `timeout`, or keeps a span that it was given. One that throws is followed by
/// `abort`, and then only by the destructor. `stream` is the one that the
/// call's kernels run on, and means nothing on the CPU.
class Transport {
public:
  virtual ~Transport() = default;

  /// Moves host memory, and waits.
  virtual void exchange(const Messages &messages) = 0;

  /// `table` is host memory with an equal row for each rank. This lays the
  /// `inserts`, as the stream's earlier work leaves them, over this rank's row,
  /// and fills in the rows of the others. The host waits once.
  virtual void gather(const char *name, std::span<std::byte> table,
                      std::span<const Insert> inserts, void *stream) = 0;

  /// Copies `bytes` to the memory that kernels run on, after the stream's
  /// earlier work and before its later work. The host does not wait for it.
  virtual void write(void *memory, std::span<const std::byte> bytes,
                     void *stream) = 0;

  /// Starts moving the memory that kernels run on, after the stream's earlier
  /// work and the earlier groups of `lane`, which is 0 or 1. Each call numbers
  /// its groups from 0. A group may have no messages.
  virtual void start(size_t group, int lane, const Messages &messages,
                     void *stream) = 0;

  /// Holds the stream's later work back until the group has ended. It comes
  /// once for each group before the call returns, unless `abort` does.
  virtual void wait(size_t group, void *stream) = 0;

  /// Gives up all that is under way, without waiting for any other rank.
  virtual void abort() noexcept = 0;

  virtual bool isCapturing(void *stream) const { return false; }

  const int rank, ranks;
  const DLDevice device;
  /// In seconds.
  const double timeout;

protected:
  Transport(int rank, int ranks, DLDevice device, double timeout)
      : rank(rank), ranks(ranks), device(device), timeout(timeout) {}
};

/// The bytes and the number of the `sends` that leave `rank`.
inline MoeTraffic countTraffic(std::span<const MoeMessage> sends, int rank) {
  MoeTraffic traffic{};
  for (const MoeMessage &message : sends) {
    if (message.peer != rank) {
      traffic.bytes += message.bytes;
      ++traffic.messages;
    }
  }
  return traffic;
}

} // namespace moe::runtime

#endif // MOE_RUNTIME_TRANSPORT_H
