// Runs a device's work in an order that its streams and events allow, and
// exposes what that order leaves open.

#ifndef MOE_EMULATE_DRIVER_SCHEDULER_H
#define MOE_EMULATE_DRIVER_SCHEDULER_H

#include "Driver/PinnedMemory.h"

#include <deque>

namespace moe::emulator {

/// Work runs only once it is wanted. Two operations of which neither follows
/// the other count as concurrent, whenever they happen to run: a kernel finds
/// poison where the other writes, and any other conflict is a Fault.
class Scheduler {
public:
  explicit Scheduler(GlobalMemory &memory) : memory(memory) {}

  LaneId addLane() { return nextLane++; }
  /// Adds work after `point`, which covers its lane, and moves `point` past it.
  void enqueue(LaneId lane, Frontier &point, Work work);
  void want(const Frontier &point) { wanted.join(point); }
  /// Runs what is wanted and can run.
  void advance();
  /// Drops all work, for a device that has failed.
  void cancel();

  const Frontier &getEnqueued() const { return enqueued; }
  bool hasFinished(const Frontier &point) const {
    return finished.covers(point);
  }
  bool isObserved(const Frontier &point) const {
    return observed.covers(point);
  }
  /// The host has learnt that `point` has finished, so later work follows it.
  void observe(const Frontier &point);

private:
  struct Lane {
    /// What has finished stays while something may be concurrent with it.
    std::deque<Operation> operations;
    bool hasStartedNext = false;
    RunningKernels running;
  };

  Operation *findNext(LaneId lane);
  std::vector<const Operation *> findConcurrent(const Operation &operation);
  void checkConflicts(const Operation &operation);
  void runKernel(Operation &operation, Lane &lane);
  bool run(Operation &operation, Lane &lane);

  GlobalMemory &memory;
  HostView hostView;
  std::map<LaneId, Lane> lanes;
  LaneId nextLane = 0;
  Frontier enqueued, wanted, finished, observed;
};

} // namespace moe::emulator

#endif
