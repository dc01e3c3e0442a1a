// Gives generated CPU code its threads, and notes when its stages end.

#include "HostCall.h"
#include "CollectiveCall.h"
#include "HostTransport.h"
#include "ParallelLoop.h"

using namespace moe::runtime;

namespace {
struct HostCall : ActiveCall {
  HostCall(const ActiveCall &common, std::pmr::memory_resource *memory)
      : ActiveCall(common), loop(int(threads), memory) {
    faults = found.data();
    parallelFor = [](MoeAbiCall *base, int64_t items, MoeAbiTask *task,
                     const int64_t *arguments) {
      static_cast<HostCall *>(base)->loop.run(items, task, arguments);
    };
  }

  void runAndReport(MoeAbiRun *entry) {
    run(entry);
    reportFaults(found);
  }

  Faults found{};
  ParallelLoop loop;
};

struct Stage {
  const char *name;
  Clock::time_point start, end;
  std::vector<int32_t> counts;
};

struct TracedCall : HostCall {
  using HostCall::HostCall;

  Clock::time_point start = Clock::now(), stageStart = start;
  std::vector<Stage> stages;
};
} // namespace

void moe::runtime::runOnHost(MoeAbiRun *entry, const ActiveCall &call,
                             std::pmr::memory_resource *memory) {
  HostCall(call, memory).runAndReport(entry);
}

static void noteStage(MoeAbiCall *base, const char *name, const int32_t *counts,
                      int64_t experts) {
  auto &call = *static_cast<TracedCall *>(base);
  call.attempt([&] {
    call.stages.push_back({name, call.stageStart, Clock::now()});
    if (counts)
      call.stages.back().counts.assign(counts, counts + experts);
    call.stageStart = Clock::now();
  });
}

void moe::runtime::traceOnHost(MoeAbiRun *entry, const ActiveCall &common,
                               std::pmr::memory_resource *memory,
                               MoeEventCallback *report, void *context) {
  TracedCall call(common, memory);
  call.observe = noteStage;
  call.resume = [](ActiveCall &base) {
    static_cast<TracedCall &>(base).stageStart = Clock::now();
  };
  call.runAndReport(entry);

  auto since = [&](Clock::time_point time) {
    return std::chrono::duration<double, std::milli>(time - call.start).count();
  };
  std::vector<MoeEvent> events;
  for (const Stage &stage : call.stages)
    events.push_back({stage.name, 0, since(stage.start), since(stage.end), 0,
                      stage.counts.empty() ? nullptr : stage.counts.data(),
                      stage.counts.size()});
  size_t groups = call.collectives ? call.collectives->getNumGroups() : 0;
  for (size_t i = 0; i < groups; ++i) {
    const Transfer &group =
        static_cast<HostTransport *>(call.getTransport())->getGroup(i);
    events.push_back({group.name, 1 + group.channel, since(group.start),
                      since(group.end),
                      countTraffic(group.sends, int(call.rank)).bytes});
  }
  std::ranges::sort(events, {}, &MoeEvent::start);
  for (const MoeEvent &event : events)
    report(context, &event);
}
