// Compiles the nested module of CUDA kernels, and keeps its PTX as a constant.

#include "moe/Codegen/MachineCode.h"
#include "moe/Codegen/Passes.h"
#include "moe/Codegen/Target.h"

#include "llvm/Target/TargetMachine.h"

namespace moe {
#define GEN_PASS_DEF_EMBEDPTXPASS
#include "moe/Codegen/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

namespace {
struct EmbedPtxPass : moe::impl::EmbedPtxPassBase<EmbedPtxPass> {
  using EmbedPtxPassBase::EmbedPtxPassBase;

  void runOnOperation() override {
    auto kernels = getOperation().lookupSymbol<ModuleOp>(ptxSymbol);
    if (!kernels)
      return;
    FailureOr<Target> machine = parseTarget(target, kernels.getLoc());
    if (failed(machine))
      return signalPassFailure();
    FailureOr<std::string> ptx =
        emitCode(kernels, *machine->createDeviceMachine(), CodeForm::Assembly);
    if (failed(ptx))
      return signalPassFailure();
    kernels.erase();
    addTextGlobal(getOperation(), ptxSymbol, *ptx);
  }
};
} // namespace
