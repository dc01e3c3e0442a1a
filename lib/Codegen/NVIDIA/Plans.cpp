// Shows a function's schedule, for users and for the tuner.

#include "moe/Codegen/Plans.h"
#include "../StageRows.h"
#include "Schedule.h"
#include "moe/Transforms/Extent.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using hopper::Plan;

LogicalResult moe::printPlans(func::FuncOp function, const Target &target,
                              const Tuning &tuning, raw_ostream &stream) {
  FailureOr<Schedule> schedule = Schedule::create(function, target, tuning);
  if (failed(schedule))
    return failure();
  stream << "function " << function.getName() << '\n';
  for (const auto &[stage, ranges] : schedule->getEntries()) {
    stream << "  " << stage.describe() << '\n';
    for (const auto &[mostRows, plan, isIdle] : ranges) {
      std::string rows = mostRows < INT64_MAX
                             ? llvm::formatv("up to {0}", mostRows).str()
                         : ranges.size() > 1 ? "more"
                                             : "any";
      stream << llvm::formatv("    {0} rows: {1}{2}\n", rows, plan.getName(),
                              isIdle ? " (idle: the stage before is chained)"
                                     : "");
    }
  }
  return success();
}

std::vector<Candidates> moe::listPlans(func::FuncOp function,
                                       const Target &target,
                                       ArrayRef<int64_t> argumentRows) {
  std::vector<Candidates> all;
  if (!target.isHopper)
    return all;
  Schedule schedule = *Schedule::create(function, target, Tuning());
  for (const Schedule::Entry &entry : schedule.getEntries()) {
    Extent extent = *getRows(entry.stage.op.getResult(0));
    int64_t factor = extent.isStatic()     ? 1
                     : extent.isReceived() ? argumentRows.back()
                                           : argumentRows[extent.argument];
    int64_t rows = llvm::divideCeilSigned(
        extent.times * factor, getSparsity(entry.stage.op.getCounts()));
    std::vector<Plan> plans = Plan::listFor(entry.stage);
    auto chosen = llvm::find(plans, entry.getRange(rows).plan);
    std::rotate(plans.begin(), chosen, chosen + 1);
    all.push_back({entry.stage.describe(), rows});
    for (const Plan &plan : plans)
      all.back().plans.push_back({plan.getName(), plan.chained});
  }
  return all;
}
