// Chooses plans for each power of two of rows: the tuned one if there is one,
// and otherwise by the cost model.

#include "Schedule.h"
#include "../StageRows.h"
#include "Hopper/CostModel.h"
#include "moe/Transforms/Extent.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using hopper::Plan;
using hopper::Stage;

/// Bucket b has more than 2^(b - 1) rows, and at most 2^b.
static constexpr int buckets = 32;
static int getBucket(int64_t rows) {
  return std::min(int(llvm::Log2_64_Ceil(std::max<int64_t>(rows, 1))),
                  buckets - 1);
}

namespace {
struct Choice {
  Plan plan;
  double time = 0;
  bool isTuned = false;
};
using Choices = std::array<Choice, buckets>;

/// The buckets that a stage's likely live rows can be in.
struct Span {
  explicit Span(MatmulStageOp op) {
    Extent rows = *getRows(op.getResult(0));
    int64_t sparsity = getSparsity(op.getCounts());
    first = getBucket(llvm::divideCeilSigned(rows.times, sparsity));
    last = rows.isStatic() ? first : buckets - 1;
  }
  int first, last;
};
} // namespace

static LogicalResult applyTuning(const Stage &stage, const Tuning &tuning,
                                 Choices &choices) {
  std::string description = stage.describe();
  for (const PlanChoice &tuned : tuning.choices) {
    if (tuned.stage != description)
      continue;
    std::optional<Plan> plan = Plan::parse(tuned.plan);
    if (!plan || !plan->fits(stage))
      return emitError(stage.op->getLoc(), "the tuning has the plan '")
             << tuned.plan << "' for the stage '" << description
             << "', whose plans are: "
             << llvm::join(llvm::map_range(Plan::listFor(stage),
                                           std::mem_fn(&Plan::getName)),
                           ", ");
    for (auto [bucket, choice] : llvm::enumerate(choices))
      if (!tuned.rows || getBucket(*tuned.rows) == int(bucket))
        choice = {*plan, 0, /*isTuned=*/true};
  }
  return success();
}

/// Fills in what is not tuned. `next` holds the choices of the next matmul.
static void applyCostModel(const Stage &stage, const Choices &next,
                           Choices &choices) {
  std::vector<Plan> plans = Plan::listFor(stage);
  Span span(stage.op);
  SmallVector<Plan> used;
  // From the most rows down, so that the largest batches get their best plan.
  for (int bucket = span.last; bucket >= span.first; --bucket) {
    auto estimate = [&](const Plan &plan) {
      double time = estimateTime(stage, plan, std::exp2(bucket));
      return plan.chained ? time - next[bucket].time : time;
    };
    Choice &choice = choices[bucket];
    if (choice.isTuned)
      continue;
    double best = INFINITY;
    for (const Plan &plan : plans) {
      // Each kernel takes time to compile, and has to earn it.
      double handicap = plan.style == Plan::Decode ? 0.005 : 0.03;
      double time = estimate(plan), score = time;
      if (!llvm::is_contained(used, plan))
        score += handicap * std::abs(time);
      if (score < best && !(plan.chained && next[bucket].isTuned)) {
        best = score;
        choice = {plan, time};
      }
    }
    used.push_back(choice.plan);
  }
}

FailureOr<Schedule> Schedule::create(func::FuncOp function,
                                     const Target &target,
                                     const Tuning &tuning) {
  Schedule schedule;
  for (auto op : function.getOps<MatmulStageOp>())
    schedule.entries.push_back({Stage(op)});

  // Last stage first: whether to chain depends on the next stage's own time.
  size_t count = schedule.entries.size();
  std::vector<Choices> choices(count + 1);
  for (size_t i = count; i-- > 0 && target.isHopper;) {
    const Stage &stage = schedule.entries[i].stage;
    if (failed(applyTuning(stage, tuning, choices[i])))
      return failure();
    applyCostModel(stage, choices[i + 1], choices[i]);
  }

  std::array<bool, buckets> isTaken{};
  for (auto [entry, chosen] : llvm::zip(schedule.entries, choices)) {
    Span span(entry.stage.op);
    for (int bucket = span.first; bucket <= span.last; ++bucket) {
      const Plan &plan = chosen[bucket].plan;
      bool isIdle = isTaken[bucket];
      isTaken[bucket] = plan.chained && !isIdle;
      if (entry.ranges.empty() || entry.ranges.back().plan != plan ||
          entry.ranges.back().isIdle != isIdle)
        entry.ranges.push_back({0, plan, isIdle});
      entry.ranges.back().mostRows = int64_t(1) << bucket;
    }
    entry.ranges.back().mostRows = INT64_MAX;
  }
  return schedule;
}

const Schedule::Range &Schedule::Entry::getRange(int64_t rows) const {
  return *llvm::find_if(
      ranges, [&](const Range &range) { return rows <= range.mostRows; });
}

const Schedule::Entry &Schedule::getEntry(MatmulStageOp op) const {
  return *llvm::find_if(
      entries, [&](const Entry &entry) { return entry.stage.op == op; });
}
