// The order of the passes that do not depend on a target.

#include "moe/Transforms/Passes.h"

#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

namespace moe {
#define GEN_PASS_REGISTRATION
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

void moe::buildNormalizePipeline(OpPassManager &pm) {
  // The inliner's default would canonicalise sizes away before they are noted.
  pm.addPass(createInlinerPass({}, [](OpPassManager &) {}));
  pm.addPass(createLowerAffinePass());
  pm.addPass(createRecordSizesPass());
  pm.addPass(createCanonicalizerPass());
  // Again, for sizes that only folding has made plain.
  pm.addPass(createRecordSizesPass());
  pm.addPass(createDecomposePass());
  pm.addPass(createNormalizePass());
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
}

void moe::buildStagePipeline(OpPassManager &pm) {
  pm.addPass(createFormMatmulStagesPass());
  pm.addPass(createLowerAffinePass());
  pm.addPass(createFormRowStagesPass());
  pm.addPass(createWidenArithmeticPass());
}

void moe::buildFusePipeline(OpPassManager &pm) {
  buildNormalizePipeline(pm);
  buildStagePipeline(pm);
}

void moe::buildOverlapPipeline(OpPassManager &pm,
                               const SchedulePassOptions &options) {
  buildFusePipeline(pm);
  pm.addPass(createSchedulePass(options));
}

namespace {
struct OverlapOptions : PassPipelineOptions<OverlapOptions> {
  Option<int64_t> chunks{
      *this, "chunks", llvm::cl::init(4),
      llvm::cl::desc("The chunks in which a rank takes its received tokens")};
  Option<int64_t> groups{
      *this, "groups", llvm::cl::init(1),
      llvm::cl::desc("The groups in which a rank takes its experts")};
  Option<int64_t> streams{
      *this, "streams", llvm::cl::init(1),
      llvm::cl::desc("2 sends rows back on a stream of their own")};
};
} // namespace

void moe::registerTransforms() {
  registerMoETransformsPasses();
  PassPipelineRegistration<>("moe-fuse", "Fuses MoE layers into stages",
                             buildFusePipeline);
  PassPipelineRegistration<OverlapOptions>(
      "moe-pipeline", "Fuses, and overlaps exchanges with stages part by part",
      [](OpPassManager &pm, const OverlapOptions &options) {
        buildOverlapPipeline(pm,
                             {options.chunks, options.groups, options.streams});
      });
}
