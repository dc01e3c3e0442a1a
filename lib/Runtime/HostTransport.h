// The CPU's transport, which keeps messages moving while kernels run.

#ifndef MOE_RUNTIME_HOSTTRANSPORT_H
#define MOE_RUNTIME_HOSTTRANSPORT_H

#include "Patience.h"
#include "Wire.h"

#include <array>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <vector>

namespace moe::runtime {

/// Messages in a queue, and what became of them.
struct Transfer {
  bool usesWire() const { return !sends.empty() || !receives.empty(); }

  const char *name;
  Channel channel;
  /// Those to and from other ranks, and those that stay here.
  std::vector<MoeMessage> sends, receives, ownSends, ownReceives;
  bool hasBegun, hasEnded;
  Clock::time_point start, end;
  Transfer *next;
};

/// A wire makes progress only while it is polled. A thread that waits polls it
/// itself. While none does, a thread of the transport wakes now and then to.
class HostTransport final : public Transport {
public:
  HostTransport(std::unique_ptr<Wire> wire, double timeout);
  ~HostTransport() override;

  void exchange(const Messages &messages) override;
  void gather(const char *name, std::span<std::byte> table,
              std::span<const Insert> inserts, void *stream) override;
  void write(void *memory, std::span<const std::byte> bytes,
             void *stream) override;
  void start(size_t group, int lane, const Messages &messages,
             void *stream) override;
  void wait(size_t group, void *stream) override;
  void abort() noexcept override;

  /// Of the last call.
  const Transfer &getGroup(size_t group) const { return groups[group]; }

private:
  using Lock = std::unique_lock<std::mutex>;

  int getQueue(const Transfer &transfer) const;
  bool hasWork() const;
  void enqueue(Transfer &transfer, Channel channel, const Messages &messages);
  Wire::Outcome advance(Transfer &transfer, double seconds);
  bool drive(Lock &lock, double seconds);
  void await(Lock &lock, const Transfer &transfer);
  [[noreturn]] void failIn(const Transfer &transfer,
                           const std::string &cause) const;
  void handOver();
  void serve();

  std::unique_ptr<Wire> wire;
  std::deque<Transfer> groups;
  /// What `exchange` and `gather` wait for.
  Transfer immediate;
  std::vector<MoeMessage> gatherSends, gatherReceives;

  /// Guards all below, and each transfer's `hasEnded` and `next`.
  std::mutex mutex;
  /// The first transfer that has not ended, on each channel of the wire.
  std::array<Transfer *, numChannels> queues{};
  /// Whether a thread is using the wire, which it does without the mutex.
  bool isDriving = false;
  bool isWaiting = false, isStopping = false;
  std::exception_ptr failure;
  std::condition_variable driven, handedOver;
  std::thread helper;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_HOSTTRANSPORT_H
