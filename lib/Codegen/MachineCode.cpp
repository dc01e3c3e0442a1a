// Runs LLVM's optimiser and back end.

#include "moe/Codegen/MachineCode.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace moe;

static void optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  // The generators have made these choices. A GPU still wants short loops
  // unrolled, so that their loads are in flight together.
  llvm::PipelineTuningOptions tuning;
  tuning.LoopVectorization = tuning.LoopInterleaving = false;
  tuning.SLPVectorization = false;
  tuning.LoopUnrolling = machine.getTargetTriple().isNVPTX();

  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine, tuning);
  builder.registerLoopAnalyses(loops);
  builder.registerFunctionAnalyses(functions);
  builder.registerCGSCCAnalyses(components);
  builder.registerModuleAnalyses(modules);
  builder.crossRegisterProxies(loops, functions, components, modules);
  builder.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O2)
      .run(module, modules);
}

FailureOr<std::string>
moe::emitCode(ModuleOp module, llvm::TargetMachine &machine, CodeForm form) {
  Builder builder(module);
  module->setAttr(LLVM::LLVMDialect::getTargetTripleAttrName(),
                  builder.getStringAttr(machine.getTargetTriple().str()));
  module->setAttr(LLVM::LLVMDialect::getDataLayoutAttrName(),
                  builder.getStringAttr(
                      machine.createDataLayout().getStringRepresentation()));
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> code =
      translateModuleToLLVMIR(module, context, "moe");
  if (!code)
    return failure();
  optimize(*code, machine);

  SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  if (form == CodeForm::OptimizedIR) {
    stream << *code;
    return std::string(bytes);
  }
  llvm::legacy::PassManager backEnd;
  if (machine.addPassesToEmitFile(backEnd, stream, nullptr,
                                  form == CodeForm::Object
                                      ? llvm::CodeGenFileType::ObjectFile
                                      : llvm::CodeGenFileType::AssemblyFile))
    return emitError(module.getLoc(), "LLVM cannot emit code for ")
           << machine.getTargetTriple().str();
  backEnd.run(*code);
  return std::string(bytes);
}

LLVM::GlobalOp moe::addTextGlobal(ModuleOp module, StringRef name,
                                  StringRef text) {
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  return LLVM::GlobalOp::create(
      builder, module.getLoc(),
      LLVM::LLVMArrayType::get(builder.getI8Type(), text.size() + 1),
      /*isConstant=*/true, LLVM::Linkage::External, name,
      builder.getStringAttr(text.str() + '\0'));
}
