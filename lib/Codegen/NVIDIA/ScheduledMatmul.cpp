// The host's choice among a stage's kernels.

#include "ScheduledMatmul.h"
#include "../StageRows.h"
#include "Groups.h"
#include "Hopper/Matmul.h"
#include "Stages.h"
#include "moe/Dialect/Ranks.h"

#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using hopper::Plan;

static int64_t countZeroedWords(const Schedule::Entry &entry) {
  int64_t words = 0;
  for (const Schedule::Range &range : entry.ranges)
    words = std::max(words, countZeroedWords(entry.stage, range.plan));
  return words;
}

int64_t nvidia::getMatmulScratchBytes(const Schedule::Entry &entry) {
  // A deferred stage has no summed plan.
  return isDeferred(entry.stage.op) ? PartTable::getBytes(entry.stage.op)
                                    : countZeroedWords(entry) * 4;
}

/// A warp takes each expert.
static Launch generatePartTable(Host &host, DeviceModule &device,
                                MatmulStageOp op) {
  auto fill = [&](Kernel &kernel, const Team &warp, Val item) {
    KernelBuilder &kb = kernel.kb;
    RowTile group = findGroup(kernel, op, kb.i32(item));
    RowRange rows = narrowToPart(kernel, warp, op, group.expert,
                                 {group.firstRow, group.firstRow + group.rows});
    kb.when(equal(warp.thread, 0), [&] {
      PartTable(kernel).store(
          {group.expert, kb.i32(rows.first), kb.i32(rows.size())});
    });
  };
  Launch launch =
      generateTeams(host, device, op, "part", Groups(op).size(), fill);
  return launch.unless(equal(getMostRowTiles(host, op, /*height=*/1), 0));
}

Val nvidia::runMatmul(Host &host, DeviceModule &device,
                      const Schedule::Entry &entry) {
  const hopper::Stage &stage = entry.stage;
  llvm::StringMap<Launch> kernels;
  auto getKernel = [&](const Plan &plan) {
    auto [found, isNew] = kernels.try_emplace(plan.getName());
    if (isNew)
      found->second = plan.style == Plan::General
                          ? generateMatmul(host, device, stage.op)
                          : hopper::generateMatmul(host, device, stage, plan);
    return found->second;
  };

  // A part has the plan of the whole stage, and so its bits.
  Val rows =
      expectLiveRows(host.getRows(stage.op.getResult(0)), stage.op.getCounts());
  // Each range overrides those with more rows.
  Val isIdle = 0, isSummed = 0;
  std::optional<Launch> chosen;
  for (const Schedule::Range &range : llvm::reverse(entry.ranges)) {
    Val applies = range.mostRows == INT64_MAX ? 1 : rows <= range.mostRows;
    isIdle = select(applies, range.isIdle, isIdle);
    isSummed = select(applies, range.plan.waveRows && !range.isIdle, isSummed);
    if (range.isIdle)
      continue;
    Launch launch = getKernel(range.plan);
    chosen = chosen ? Launch::choose(applies, launch, *chosen) : launch;
  }
  if (stage.op.getZeroDeadRows())
    generateDeadRows(host, device, stage.op).enqueue(host);
  if (host.part)
    generatePartTable(host, device, stage.op).enqueue(host);
  if (int64_t words = countZeroedWords(entry))
    host.callRuntime("moe_clear", offsetof(MoeAbiCall, clear),
                     {host.getScratch().address, isSummed * words});
  if (chosen)
    chosen->unless(differ(isIdle, 0)).enqueue(host);
  return differ(isSummed, 0);
}
