// Runs the whole compiler on a module.

#include "moe/Compiler/Compiler.h"
#include "Link.h"
#include "moe/Codegen/MachineCode.h"
#include "moe/Codegen/Passes.h"
#include "moe/Codegen/Target.h"

#include "mlir/Pass/PassManager.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace moe;

FailureOr<std::string> moe::compile(ModuleOp module, StringRef targetName,
                                    Output output) {
  Location nowhere = UnknownLoc::get(module.getContext());
  llvm::Expected<Target> target = Target::parse(targetName);
  if (!target)
    return emitError(nowhere, toString(target.takeError()));
  if (output == Output::PTX && !target->isCuda())
    return emitError(nowhere, "only a CUDA target has PTX, but the target is '")
           << targetName << "'";

  OwningOpRef<ModuleOp> lowered = module.clone();
  PassManager pm(module.getContext());
  buildLowerPipeline(pm, targetName);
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
