// Orders and runs the work of a device's streams, and finds races between them.

#include "Driver/Scheduler.h"

#include <ranges>
#include <utility>

namespace moe::emulator {

void Scheduler::enqueue(LaneId lane, Frontier &point, Work work) {
  point.join(observed);
  point.counts[lane] = ++enqueued.counts[lane];
  if (work.sequence) {
    point.join(*work.sequence);
    *work.sequence = point;
    want(point); // Other ranks wait for it.
  }
  work.heldByGraphs = nullptr;
  std::deque<Operation> &operations = lanes[lane].operations;
  operations.push_back({std::move(work), lane, point});
  hostView.noteEnqueued(operations.back());
}

Operation *Scheduler::findNext(LaneId lane) {
  std::deque<Operation> &operations = lanes.at(lane).operations;
  uint64_t unfinished = enqueued.get(lane) - finished.get(lane);
  return unfinished ? &operations[operations.size() - unfinished] : nullptr;
}

std::vector<const Operation *>
Scheduler::findConcurrent(const Operation &operation) {
  std::vector<const Operation *> concurrent;
  for (const auto &[id, lane] : lanes) {
    if (id == operation.lane)
      continue;
    auto first = std::ranges::upper_bound(
        lane.operations, operation.frontier.get(id), {}, &Operation::getNumber);
    for (;
         first != lane.operations.end() && !operation.precedes(first->frontier);
         ++first)
      concurrent.push_back(&*first);
  }
  return concurrent;
}

void Scheduler::checkConflicts(const Operation &operation) {
  static constexpr std::pair<RangeSet Effects::*, const char *> uses[] = {
      {&Effects::reads, "reads"},
      {&Effects::writes, "writes"},
      {&Effects::atomics, "updates"}};
  const Work &work = operation.work;
  for (const Operation *other : findConcurrent(operation))
    for (auto [use, verb] : uses)
      for (auto [otherUse, otherVerb] : uses) {
        if (use == otherUse && use != &Effects::writes)
          continue;
        for (Range range : (other->work.effects.*otherUse).get())
          if (const Range *found = (work.effects.*use).find(range))
            fail(Status::LaunchFailed, "race between streams: ", work.name, " ",
                 verb, " ",
                 memory.describe(std::max(range.begin, found->begin)),
                 ", which ", other->work.name, " ", otherVerb,
                 ", and no event orders them");
      }
}

void Scheduler::runKernel(Operation &operation, Lane &lane) {
  std::vector<std::pair<std::byte *, std::vector<std::byte>>> hidden;
  for (const Operation *other : findConcurrent(operation))
    for (Range range : other->work.effects.writes.get()) {
      const GlobalMemory::Allocation *allocation = memory.find(range.begin);
      if (!allocation || !allocation->contains(range.begin, range.size()))
        continue;
      std::byte *data = memory.access(range.begin, range.size());
      hidden.emplace_back(data, std::vector(data, data + range.size()));
      fillWithPoison(data, range.size());
    }
  operation.work.run(operation.work.effects, lane.running);
  checkConflicts(operation);
  for (const auto &[data, bytes] : std::views::reverse(hidden))
    std::ranges::copy(bytes, data);
}

bool Scheduler::run(Operation &operation, Lane &lane) {
  Work &work = operation.work;
  if (work.isKernel) {
    runKernel(operation, lane);
    return true;
  }
  if (!lane.hasStartedNext) {
    lane.running.clear();
    checkConflicts(operation);
    hostView.noteStarted(operation);
  }
  lane.hasStartedNext = work.run && !work.run(work.effects, lane.running);
  if (lane.hasStartedNext)
    return false;
  hostView.noteFinished(operation);
  return true;
}

void Scheduler::advance() {
  for (bool hasMoved = true; std::exchange(hasMoved, false);)
    for (auto &[id, lane] : lanes) {
      Operation *next = findNext(id);
      if (!next || !next->precedes(wanted))
        continue;
      Frontier after = finished;
      ++after.counts[id];
      if (!after.covers(next->frontier) || !run(*next, lane))
        continue;
      next->work.run = nullptr;
      finished = std::move(after);
      hasMoved = true;
    }
}

void Scheduler::cancel() {
  lanes.clear();
  hostView.clear();
  finished = enqueued;
}

void Scheduler::observe(const Frontier &point) {
  observed.join(point);
  hostView.noteObserved(observed);
  std::vector<const Frontier *> future = {&observed};
  for (auto &[id, lane] : lanes)
    if (const Operation *next = findNext(id))
      future.push_back(&next->frontier);
  for (auto &[id, lane] : lanes) {
    auto isFollowed = [&](const Frontier *later) {
      return lane.operations.front().precedes(*later);
    };
    while (!lane.operations.empty() && std::ranges::all_of(future, isFollowed))
      lane.operations.pop_front();
  }
  std::erase_if(
      lanes, [](const auto &entry) { return entry.second.operations.empty(); });
}

} // namespace moe::emulator
