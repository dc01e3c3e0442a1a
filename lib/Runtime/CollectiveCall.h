// One call of a function that communicates, on any target.

#ifndef MOE_RUNTIME_COLLECTIVECALL_H
#define MOE_RUNTIME_COLLECTIVECALL_H

#include "ActiveCall.h"
#include "Communicator.h"

namespace moe::runtime {

class CollectiveCall {
public:
  /// Fails, on this rank alone, if the call has no usable communicator.
  CollectiveCall(const FunctionSpec &function, const MoeCall &call);

  /// Checks that the communicator suits the module, and takes the call's sizes.
  template <typename Evaluate>
  void accept(const MoeGrid &grid, const Evaluate &evaluate) {
    checkRanks(grid);
    communicator.rows.clear();
    for (const LayoutSpec &layout : spec.layouts)
      communicator.rows.push_back(evaluate(layout.sentRows));
    for (const SumSpec &sum : spec.sums)
      communicator.rows.push_back(evaluate(sum.rows));
  }
  void checkDevice(DLDevice device) const;

  /// As moeFunctionGetReceiveRows.
  int64_t findReceiveRows();

  /// Agrees now, as that cannot be done once a capture has begun.
  void prepareCapture();

  /// Fills in the fields of collectives.
  void bind(ActiveCall &call);
  /// Follows the generated code, whether or not that failed.
  void finish(ActiveCall &call);

  /// Throws the exception that is being handled. If the other ranks do not know
  /// of it, this tells them or, where that cannot be done, ends the connection.
  [[noreturn]] void giveUp(Proposal::Purpose purpose);

  Transport &getTransport() const {
    return communicator.connection.getTransport();
  }
  size_t getNumGroups() const { return communicator.isAwaited.size(); }

private:
  enum class State {
    Starting,  ///< The other ranks will come to an agreement.
    Capturing, ///< Nothing moves until the graph is launched.
    Agreed,    ///< The other ranks count on this one's messages.
    Ended      ///< Nothing is left to tell the other ranks.
  };

  void checkRanks(const MoeGrid &grid) const;
  void checkCapturable() const;
  void checkSums() const;
  void checkCounts(size_t layout) const;
  void checkReceiveBounds(const LayoutShape &shape) const;

  /// Stands for the program and the sizes of its messages, unless it is ragged.
  uint64_t getKey() const;
  bool isSettled() const;
  void chooseState();
  void agree(MoeAbiFault *faults, std::optional<size_t> layout = std::nullopt,
             const int32_t *counts = nullptr);
  void shareCounts(const ActiveCall &call, size_t layout, const int32_t *counts,
                   int32_t *received);
  const MoeAbiSpan *listSpans(size_t layout, int64_t chunk, int64_t group,
                              int64_t side);
  void startGroup(const ActiveCall &call, const char *name, int lane);
  void endGroup();
  void wait(size_t group);

  const FunctionSpec &function;
  const CollectiveSpec &spec;
  MoeCommunicator &communicator;
  int64_t receiveRows;
  void *stream;
  State state = State::Starting;
  /// Of the group that is being listed.
  const char *groupName = nullptr;
  int groupLane = 0;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_COLLECTIVECALL_H
