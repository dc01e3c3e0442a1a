// Runs the whole compiler on a module.

#include "moe/Compiler/Compiler.h"
#include "Link.h"
#include "moe/Codegen/MachineCode.h"
#include "moe/Codegen/Passes.h"
#include "moe/Codegen/Plans.h"
#include "moe/Transforms/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace moe;

/// A fused and scheduled copy of `module`, or null.
static OwningOpRef<ModuleOp> fuse(ModuleOp module) {
  OwningOpRef<ModuleOp> fused = module.clone();
  PassManager pm(module.getContext());
  buildFusePipeline(pm);
  pm.addPass(createSchedulePass());
  if (failed(pm.run(*fused)))
    return nullptr;
  return fused;
}

static FailureOr<std::string> showPlans(ModuleOp module, const Target &target,
                                        const Tuning &tuning) {
  OwningOpRef<ModuleOp> fused = fuse(module);
  if (!fused)
    return failure();
  std::string text;
  llvm::raw_string_ostream stream(text);
  for (auto function : fused->getOps<func::FuncOp>())
    if (function.isPublic() &&
        failed(printPlans(function, target, tuning, stream)))
      return failure();
  return text;
}

FailureOr<std::vector<Candidates>>
moe::listCandidates(ModuleOp module, StringRef targetName, StringRef name,
                    ArrayRef<int64_t> argumentRows) {
  Location nowhere = UnknownLoc::get(module.getContext());
  FailureOr<Target> target = parseTarget(targetName, nowhere);
  OwningOpRef<ModuleOp> fused = fuse(module);
  if (failed(target) || !fused)
    return failure();
  auto function = fused->lookupSymbol<func::FuncOp>(name);
  if (!function || function.getNumArguments() != argumentRows.size())
    return emitError(nowhere, "there is no function '")
           << name << "' with " << argumentRows.size() << " arguments";
  return listPlans(function, *target, argumentRows);
}

FailureOr<std::string> moe::compile(ModuleOp module, StringRef targetName,
                                    Output output, const Tuning &tuning) {
  Location nowhere = UnknownLoc::get(module.getContext());
  FailureOr<Target> target = parseTarget(targetName, nowhere);
  if (failed(target))
    return failure();
  if ((output == Output::PTX || output == Output::Plan) && !target->isCuda())
    return emitError(nowhere, "only a CUDA target has ")
           << (output == Output::PTX ? "PTX" : "plans")
           << ", but the target is '" << targetName << "'";
  if (output == Output::Plan)
    return showPlans(module, *target, tuning);

  OwningOpRef<ModuleOp> lowered = module.clone();
  PassManager pm(module.getContext());
  buildLowerPipeline(pm, targetName, tuning);
  if (failed(pm.run(*lowered)))
    return failure();
  if (output == Output::PTX) {
    auto ptx = lowered->lookupSymbol<LLVM::GlobalOp>(ptxSymbol);
    if (!ptx)
      return emitError(nowhere, "the input is already lowered, without PTX");
    return cast<StringAttr>(ptx.getValueAttr()).getValue().drop_back().str();
  }

  std::unique_ptr<llvm::TargetMachine> machine = target->createHostMachine();
  if (output == Output::LLVM)
    return emitCode(*lowered, *machine, CodeForm::OptimizedIR);
  std::string source;
  llvm::raw_string_ostream(source) << module;
  addTextGlobal(*lowered, "moe_source", source);
  FailureOr<std::string> object =
      emitCode(*lowered, *machine, CodeForm::Object);
  if (failed(object))
    return failure();
  llvm::Expected<std::string> linked = linkSharedObject(*object);
  if (!linked)
    return emitError(nowhere, toString(linked.takeError()));
  return std::move(*linked);
}
