// Lists and names the plans, and shares out a block's memory.

#include "Plan.h"
#include "../../KernelBuilder.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia::hopper;

static constexpr StringLiteral summedPrefix = " summed=";

static constexpr Plan allPlans[] = {
    {Plan::Decode, 8, 64},
    {Plan::Decode, 16, 64},
    {Plan::Decode, 32, 64},
    {Plan::Decode, 16, 128},
    {Plan::Decode, 32, 128},
    {Plan::PingPong, 64, 128},
    {Plan::PingPong, 64, 256},
    {Plan::PingPong, 128, 128},
    {Plan::PingPong, 128, 192},
    {Plan::Cooperative, 128, 128},
    {Plan::Cooperative, 128, 256},
    {Plan::Cooperative, 128, 128, /*chained=*/true},
    {Plan::Cooperative, 128, 256, /*chained=*/true},
    // With a fourth warpgroup, ptxas has too few registers for a wider wgmma.
    {Plan::PingPong, 128, 128, /*chained=*/false, /*waveRows=*/16384},
    {Plan::PingPong, 128, 128, /*chained=*/false, /*waveRows=*/32768},
    {Plan::General}};

std::string Plan::getName() const {
  constexpr StringLiteral styles[] = {"general", "decode", "cooperative",
                                      "pingpong"};
  std::string name = styles[style].str();
  if (style != General)
    name += llvm::formatv(" {0}x{1}", rows, columns);
  if (chained)
    name += " chained";
  if (waveRows)
    name += (summedPrefix + Twine(waveRows)).str();
  return name;
}

std::optional<Plan> Plan::parse(StringRef name) {
  uint32_t rowsInWave = 0;
  name.split(summedPrefix).second.getAsInteger(/*Radix=*/10, rowsInWave);
  for (Plan plan : allPlans) {
    if (plan.waveRows && rowsInWave)
      plan.waveRows = rowsInWave;
    if (plan.getName() == name)
      return plan;
  }
  return std::nullopt;
}

std::vector<Plan> Plan::listFor(const Stage &stage) {
  std::vector<Plan> plans;
  llvm::copy_if(allPlans, std::back_inserter(plans),
                [&](const Plan &plan) { return plan.fits(stage); });
  return plans;
}

int64_t Plan::getColumnTiles(const Stage &stage) const {
  return llvm::divideCeilSigned(stage.width, int64_t(getResultColumns(stage)));
}

int64_t Plan::getLhsSteps(const Stage &stage) const {
  return llvm::divideCeilSigned(stage.depth, int64_t(side) * getSlabs());
}

/// Whether each product has whole boxes of weights, and of results.
static bool hasWholeBoxes(const Plan &plan, const Stage &stage) {
  bool needsNone = plan.style == Plan::Decode &&
                   (stage.layout == Layout::OutIn || stage.interleaved);
  return needsNone || plan.getResultColumns(stage) % side == 0;
}

/// Whether a thread's sums leave it registers for the epilogue.
static bool hasRegisters(const Plan &plan, const Stage &stage) {
  constexpr int boxWords = 16, runSums = side / 2, mostWords = 176;
  int sums = plan.countSums();
  if (sums > mostWords)
    return !stage.copiesRows && stage.finishesInRegisters &&
           stage.op.hasPlainResult() && stage.boxedInputs.empty() &&
           stage.epilogueWork <= 80;
  if (!stage.finishesInRegisters)
    return true;
  // A run's results take the places of its inputs and sums.
  int grown =
      boxWords * countBoxes(stage.boxedResults) - runSums * int(stage.products);
  return sums + std::max(boxWords * countBoxes(stage.boxedInputs), grown) <=
         mostWords;
}

bool Plan::fits(const Stage &stage) const {
  if (style == General)
    return true;
  if (!stage.obstacle.empty() || !hasWholeBoxes(*this, stage))
    return false;
  if (style != Decode && !hasRegisters(*this, stage))
    return false;
  if (waveRows && (stage.copiesRows || !stage.getSummable()))
    return false;
  if (chained) {
    std::optional<Stage> next = stage.getChainable();
    if (!next || !hasWholeBoxes(*this, *next) || !hasRegisters(*this, *next))
      return false;
    // Boxes that are still being stored cannot also hold staged sums.
    if (stage.boxedResults.size() > 1 && !next->finishesInRegisters)
      return false;
  }
  constexpr int leastStages = 3;
  return SharedLayout(stage, *this).stages >= leastStages;
}

SharedLayout::SharedLayout(const Stage &stage, const Plan &plan) {
  // A multiprocessor has 228 KB, and the system takes 1 KB of each block's.
  constexpr int64_t wholeBytes = 227 << 10, halfBytes = 113 << 10;
  constexpr int64_t mostStages = 12, barrierBytes = (2 * mostStages + 2) * 8;
  const Stage last = plan.chained ? *stage.getChainable() : stage;
  bool decodes = plan.style == Plan::Decode;
  bool storesBoxes = !decodes && last.finishesInRegisters;
  int warps = decodes ? 1 : 4 * plan.getConsumers();
  // A heavy epilogue would spill if a run's results waited in registers. Beside
  // few sums it has room for them, which is needed if they are many.
  int resultBoxes = countBoxes(last.boxedResults);
  if (storesBoxes && !plan.chained &&
      (!stage.boxedInputs.empty() || !stage.hasShortEpilogue()) &&
      (plan.countSums() > side || resultBoxes <= 4))
    batch = std::max(resultBoxes, 1);
  if (last.sumsRows)
    stagedColumns = int(MatmulStageOp::summedColumns * last.products);
  auto getStagedBytes = [&] { return warpRows * getStagedPitch() * 4; };
  stagingBytes = decodes       ? plan.rows * plan.getTransposedPitch() * 4
                 : storesBoxes ? batch * boxBytes
                               : getStagedBytes();
  inputBytes = storesBoxes ? countBoxes(stage.boxedInputs) * boxBytes : 0;
  int64_t inputBarrierBytes = inputBytes ? warps * 8 : 0;
  int64_t keptBytes = plan.chained ? plan.rows * stage.width * 2 : 0;
  int64_t tableBytes = (stage.experts * (1 + plan.getMostWaves(stage)) + 2) * 4;

  int64_t stepBytes = int64_t(plan.getSlabs()) * plan.getSlabBytes();
  int64_t spare = (decodes ? halfBytes : wholeBytes) - keptBytes -
                  int64_t(warps) * (stagingBytes + inputBytes) - barrierBytes -
                  inputBarrierBytes - tableBytes;
  // Gives each warp `bytes`, unless that takes the ring below `enough` stages.
  auto growStaging = [&](int bytes, int64_t enough) {
    int64_t left = spare - int64_t(warps) * (bytes - stagingBytes);
    if (left / stepBytes < std::min(spare / stepBytes, enough))
      return false;
    stagingBytes = bytes;
    spare = left;
    return true;
  };
  constexpr int64_t enoughStages = 4;
  if (storesBoxes) {
    // With a second box, a warp fills one while the other is being stored.
    // Further ones spare it a wait for each result.
    for (int boxes = batch + 1; boxes <= std::max(resultBoxes, 2); ++boxes)
      if (!growStaging(boxes * boxBytes,
                       boxes == 2 ? enoughStages : mostStages))
        break;
  } else if (!decodes && last.looksUp && stagedColumns < side) {
    // A combine then reads whole lines of the rows that it looks up.
    int narrow = std::exchange(stagedColumns, side);
    if (!growStaging(getStagedBytes(), enoughStages))
      stagedColumns = narrow;
  }
  stages = int(std::clamp<int64_t>(spare / stepBytes, 0, mostStages));

  kept = stages * stepBytes;
  inputs = kept + keptBytes;
  staging = inputs + int64_t(warps) * inputBytes;
  barriers = staging + int64_t(warps) * stagingBytes;
  inputBarriers = barriers + barrierBytes;
  table = inputBarriers + inputBarrierBytes;
  end = table + tableBytes;
}
