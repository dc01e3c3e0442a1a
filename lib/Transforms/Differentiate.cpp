// Derives a backward pass.

#include "moe/Transforms/Passes.h"

namespace moe {
#define GEN_PASS_DEF_DIFFERENTIATEPASS
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

namespace {
struct DifferentiatePass : moe::impl::DifferentiatePassBase<DifferentiatePass> {
  using DifferentiatePassBase::DifferentiatePassBase;
  void runOnOperation() override { signalPassFailure(); }
};
struct RecomputePass : moe::impl::RecomputePassBase<RecomputePass> {
  using RecomputePassBase::RecomputePassBase;
  void runOnOperation() override { signalPassFailure(); }
};
} // namespace
