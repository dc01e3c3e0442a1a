// The order of the passes from a user's layer to the LLVM dialect.

#include "moe/Codegen/Passes.h"
#include "moe/Transforms/Passes.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/NVVMToLLVM/NVVMToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVMPass.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"

using namespace mlir;

namespace moe {
#define GEN_PASS_REGISTRATION
#include "moe/Codegen/Passes.h.inc"
} // namespace moe

FailureOr<moe::Target> moe::parseTarget(StringRef text, Location loc) {
  llvm::Expected<Target> target = Target::parse(text);
  if (!target)
    return emitError(loc, toString(target.takeError()));
  return *target;
}

void moe::buildLowerPipeline(OpPassManager &pm, StringRef target,
                             const Tuning &tuning) {
  buildNormalizePipeline(pm);
  pm.addPass(createAllowApproximationsPass());
  buildStagePipeline(pm);
  pm.addPass(createAllowApproximationsPass());
  pm.addPass(createSchedulePass());
  pm.addPass(createPlanMemoryPass());
  pm.addPass(createGeneratePass({target.str()}, tuning));
  pm.addPass(createExpandMathPass({target.str()}));
  pm.addPass(createSCFToControlFlowPass());
  pm.addPass(createConvertNVVMToLLVMPass());
  pm.addPass(createConvertVectorToLLVMPass());
  pm.addPass(createConvertMathToLLVMPass());
  pm.addPass(createArithToLLVMConversionPass());
  pm.addPass(createConvertControlFlowToLLVMPass());
  pm.addPass(createUBToLLVMConversionPass());
  pm.addPass(createReconcileUnrealizedCastsPass());
  pm.addPass(createEmbedPtxPass({target.str()}));
}

namespace {
struct LowerOptions : PassPipelineOptions<LowerOptions> {
  Option<std::string> target{*this, "target",
                             llvm::cl::desc("cpu, cpu:ISA, cuda or cuda:sm_NN"),
                             llvm::cl::init("cpu")};
};
} // namespace

void moe::registerCodegen() {
  registerMoECodegenPasses();
  PassPipelineRegistration<LowerOptions>(
      "moe-lower", "Lowers MoE layers to the LLVM dialect, for a target",
      [](OpPassManager &pm, const LowerOptions &options) {
        buildLowerPipeline(pm, options.target);
      });
}
