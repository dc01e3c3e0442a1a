// How ranks learn each other's sizes, counts and errors before payload moves.

#ifndef MOE_RUNTIME_AGREEMENT_H
#define MOE_RUNTIME_AGREEMENT_H

#include "Connection.h"
#include "Faults.h"
#include "Layout.h"
#include "Manifest.h"

namespace moe::runtime {

/// What one rank brings to an agreement.
struct Proposal {
  enum Purpose : int32_t { Call, ReceiveRows, Synchronize, Time, Agree };

  Purpose purpose;
  /// Why this rank cannot go on.
  const MoeError *refusal = nullptr;
  const CollectiveSpec *program = nullptr;
  int64_t receiveRows = 0;
  std::span<const int64_t> rows;
  /// In the memory that kernels run on, as the work on `stream` leaves them.
  std::span<const int32_t> counts;
  MoeAbiFault *faults = nullptr;
  void *stream = nullptr;
};

/// Each rank sends all others one message. Its size depends only on earlier
/// agreements, so messages pair up whatever the ranks are doing.
class Agreement {
public:
  /// Adds to the totals in `info`.
  Agreement(Connection &connection, MoeCommunicatorInfo &info);

  /// Unless the connection fails, it either returns on all ranks or throws the
  /// same error on all.
  void reach(const Proposal &proposal);

  /// Keeps faults that came after a call's last agreement for the next one.
  void defer(const Faults &faults) { lateFaults = faults; }

  // What the ranks proposed, until the next agreement.
  int64_t getReceiveRows(int64_t rank) const;
  int64_t getRows(int64_t rank, size_t index) const;
  CountTable getCounts() const;

private:
  struct Header;

  Header &getHeader(int64_t rank) const;
  void gather(const Proposal &proposal, std::string_view text);
  void checkHeaders(const Proposal &proposal, std::string_view text);
  void checkFaults(const Proposal &proposal);
  std::string fetchText(int owner, const Proposal &proposal,
                        std::string_view text);
  void count(const Proposal &proposal, MoeTraffic sent);

  Connection &connection;
  MoeCommunicatorInfo &info;
  /// Each rank's message: a header, its rows, its counts and padding.
  std::unique_ptr<std::byte[]> table;
  size_t messageBytes, countsOffset = 0;
  Faults lateFaults{};
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_AGREEMENT_H
