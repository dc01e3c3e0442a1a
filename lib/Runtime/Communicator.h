// What a communicator keeps from one call to the next.

#ifndef MOE_RUNTIME_COMMUNICATOR_H
#define MOE_RUNTIME_COMMUNICATOR_H

#include "Agreement.h"

#include <functional>
#include <set>

/// The methods behave as the moeCommunicator functions of the C API.
struct MoeCommunicator {
  explicit MoeCommunicator(std::unique_ptr<moe::runtime::Transport> transport);
  MoeCommunicator(const MoeCommunicator &) = delete;
  MoeCommunicator &operator=(const MoeCommunicator &) = delete;

  void synchronize(const MoeModule *module, void *stream);
  double time(void *stream, const std::function<void()> &work);
  void agree(const char *error);
  void exchange(std::span<const MoeMessage> sends,
                std::span<const MoeMessage> receives);

  /// Fails on all ranks because of the exception that is being handled here.
  [[noreturn]] void forwardError(moe::runtime::Proposal::Purpose purpose,
                                 void *stream);

  MoeCommunicatorInfo info;
  int64_t neededRows = 0;
  moe::runtime::Connection connection;
  moe::runtime::Agreement agreement;
  /// CUDA: the keys of the calls that the ranks have agreed on.
  std::set<uint64_t> agreedCalls;

  // A call's lists, kept so that later calls allocate nothing.
  std::vector<moe::runtime::Layout> layouts;
  std::vector<MoeMessage> sends, receives;
  std::vector<int64_t> rows, arrivals;
  std::vector<bool> isAwaited;
};

#endif // MOE_RUNTIME_COMMUNICATOR_H
