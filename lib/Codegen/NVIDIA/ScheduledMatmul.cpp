// The host's choice among a stage's kernels.

#include "ScheduledMatmul.h"
#include "Hopper/Matmul.h"
#include "Stages.h"

#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using hopper::Plan;

int64_t nvidia::getMatmulScratchBytes(const Schedule::Entry &entry) {
  int64_t words = 0;
  for (const Schedule::Range &range : entry.ranges)
    words = std::max(words, countZeroedWords(entry.stage, range.plan));
  return words * 4;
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

  // Each range overrides those with more rows.
  Val rows = host.getRows(stage.op.getResult(0)), isIdle = 0, isSummed = 0;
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
  if (int64_t bytes = getMatmulScratchBytes(entry))
    host.callRuntime("moe_clear", offsetof(MoeAbiCall, clear),
                     {host.getScratch().address, isSummed * (bytes / 4)});
  if (chosen)
    chosen->unless(differ(isIdle, 0)).enqueue(host);
  return differ(isSummed, 0);
}
