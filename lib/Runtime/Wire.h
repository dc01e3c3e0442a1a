// The ways in which host memory reaches another process.

#ifndef MOE_RUNTIME_WIRE_H
#define MOE_RUNTIME_WIRE_H

#include "Transport.h"

#include <memory>
#include <set>

namespace moe::runtime {

/// Messages on one channel never pair up with those on another.
enum Channel { FirstLane, SecondLane, AgreementChannel, HostChannel };
constexpr int numChannels = HostChannel + 1;

/// One thread at a time calls a wire, which holds one transfer on each channel.
/// No message is to this rank. Its errors give only the cause.
class Wire {
public:
  enum Progress {
    Blocking,       ///< `poll` waits for the end, and there is only channel 0.
    OnAnyThread,    ///< `poll` returns at once.
    OnCallersThread ///< The same, but no thread of the runtime may call it.
  };

  enum Outcome { Idle, Moved, Ended };

  virtual ~Wire() = default;

  /// The messages stay valid until they have ended.
  virtual void begin(int channel, const Messages &messages) = 0;
  /// Moves them on, for no longer than `seconds`.
  virtual Outcome poll(int channel, double seconds) = 0;
  /// The ranks with which they have not ended.
  virtual std::set<int> listOutstanding(int channel) const = 0;
  virtual void cancel() noexcept {}

  const int rank, ranks;
  const Progress progress;

protected:
  Wire(int rank, int ranks, Progress progress)
      : rank(rank), ranks(ranks), progress(progress) {}
};

std::unique_ptr<Wire> createCallerWire(const MoeTransport &transport);

/// On a duplicate of the MPI_Comm that `comm` points to.
std::unique_ptr<Wire> createMpiWire(const void *comm, double timeout);

/// Joins the processes of the launcher, or is alone if there is none.
std::unique_ptr<Wire> createLaunchedWire(double timeout);

} // namespace moe::runtime

#endif // MOE_RUNTIME_WIRE_H
