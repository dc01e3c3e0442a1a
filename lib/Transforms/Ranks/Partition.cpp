#include "moe/Transforms/Passes.h"

namespace moe {
#define GEN_PASS_DEF_PARTITIONPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

namespace {
struct PartitionPass : moe::impl::PartitionPassBase<PartitionPass> {
  using PartitionPassBase::PartitionPassBase;
  void runOnOperation() override { signalPassFailure(); }
};
} // namespace
