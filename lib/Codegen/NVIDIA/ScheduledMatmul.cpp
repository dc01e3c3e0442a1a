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

/// Rounding to 16 bits hides the error of the GPU's quick exp and division.
static void allowApproximations(MatmulStageOp op) {
  if (op.getBatchInvariant() || sizeOf(op.getType().getElementType()) != 2)
    return;
  op.getBody()->walk([](Operation *inner) {
    if (auto exponential = dyn_cast<math::ExpOp>(inner))
      exponential.setFastmath(arith::FastMathFlags::afn);
    else if (auto division = dyn_cast<arith::DivFOp>(inner))
      division.setFastmath(arith::FastMathFlags::afn);
  });
}

Val nvidia::runMatmul(Host &host, DeviceModule &device,
                      const Schedule::Entry &entry) {
  const hopper::Stage &stage = entry.stage;
  allowApproximations(stage.op);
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
  Val rows = host.getRows(stage.op), isIdle = 0, zeroedWords = 0;
  std::optional<Launch> chosen;
  for (const Schedule::Range &range : llvm::reverse(entry.ranges)) {
    Val applies = range.mostRows == INT64_MAX ? 1 : rows <= range.mostRows;
    isIdle = select(applies, range.isIdle, isIdle);
    zeroedWords =
        select(applies, range.isIdle ? 0 : countZeroedWords(stage, range.plan),
               zeroedWords);
    if (range.isIdle)
      continue;
    Launch launch = getKernel(range.plan);
    chosen = chosen ? Launch::choose(applies, launch, *chosen) : launch;
  }
  if (!chosen)
    return 0;
  if (getMatmulScratchBytes(entry) != 0)
    host.callRuntime("moe_clear", offsetof(MoeAbiCall, clear),
                     {host.getScratch().address, zeroedWords});
  chosen->unless(differ(isIdle, 0)).enqueue(host);
  return differ(zeroedWords, 0);
}
