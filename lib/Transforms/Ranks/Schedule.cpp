#include "moe/Transforms/Passes.h"

namespace moe {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

namespace {
struct SchedulePass : moe::impl::SchedulePassBase<SchedulePass> {
  using SchedulePassBase::SchedulePassBase;
  void runOnOperation() override { signalPassFailure(); }
};
} // namespace
