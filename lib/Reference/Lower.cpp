// Takes one function of a module through the reference lowering to LLVM.
//
// After `--convert-moe-to-linalg` this uses upstream's passes and libm alone,
// so that it shares no mistake with a target's code generator.

#include "Lower.h"

#include "moe/Transforms/Passes.h"

#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/BufferizationToMemRef/BufferizationToMemRef.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/MathToLibm/MathToLibm.h"
#include "mlir/Conversion/MemRefToLLVM/MemRefToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Dialect/Arith/Transforms/BufferDeallocationOpInterfaceImpl.h"
#include "mlir/Dialect/Arith/Transforms/BufferViewFlowOpInterfaceImpl.h"
#include "mlir/Dialect/Arith/Transforms/BufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Bufferization/Pipelines/Passes.h"
#include "mlir/Dialect/Bufferization/Transforms/FuncBufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Bufferization/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/Extensions/InlinerExtension.h"
#include "mlir/Dialect/Linalg/Passes.h"
#include "mlir/Dialect/Linalg/Transforms/BufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Linalg/Utils/Utils.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/MemRef/Transforms/AllocationOpInterfaceImpl.h"
#include "mlir/Dialect/MemRef/Transforms/Passes.h"
#include "mlir/Dialect/SCF/Transforms/BufferDeallocationOpInterfaceImpl.h"
#include "mlir/Dialect/SCF/Transforms/BufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Tensor/IR/TensorInferTypeOpInterfaceImpl.h"
#include "mlir/Dialect/Tensor/Transforms/BufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Tensor/Transforms/RuntimeOpVerification.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Interfaces/RuntimeVerifiableOpInterface.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;

static void prepareContext(MLIRContext &context) {
  DialectRegistry registry;
  arith::registerBufferDeallocationOpInterfaceExternalModels(registry);
  arith::registerBufferViewFlowOpInterfaceExternalModels(registry);
  arith::registerBufferizableOpInterfaceExternalModels(registry);
  bufferization::func_ext::registerBufferizableOpInterfaceExternalModels(
      registry);
  func::registerInlinerExtension(registry);
  linalg::registerBufferizableOpInterfaceExternalModels(registry);
  memref::registerAllocationOpInterfaceExternalModels(registry);
  scf::registerBufferDeallocationOpInterfaceExternalModels(registry);
  scf::registerBufferizableOpInterfaceExternalModels(registry);
  tensor::registerBufferizableOpInterfaceExternalModels(registry);
  tensor::registerInferTypeOpInterfaceExternalModels(registry);
  tensor::registerRuntimeVerifiableOpInterfaceExternalModels(registry);
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  context.appendDialectRegistry(registry);
  context.loadDialect<bufferization::BufferizationDialect, LLVM::LLVMDialect,
                      ub::UBDialect>();
}

static std::string describe(Location loc, StringRef message) {
  auto place = loc->findInstanceOf<FileLineColLoc>();
  if (!place)
    return message.str();
  return llvm::formatv("{0}:{1}:{2}: {3}", place.getFilename().getValue(),
                       place.getLine(), place.getColumn(), message);
}

/// Runs `steps`, and turns their first error diagnostic into an Error.
static llvm::Error captureError(MLIRContext *context,
                                function_ref<LogicalResult()> steps) {
  std::string message;
  ScopedDiagnosticHandler handler(context, [&](Diagnostic &diagnostic) {
    if (message.empty() &&
        diagnostic.getSeverity() == DiagnosticSeverity::Error)
      message = describe(diagnostic.getLocation(), diagnostic.str());
  });
  if (succeeded(steps()))
    return llvm::Error::success();
  return llvm::createStringError("the reference cannot be built: " + message);
}

static LogicalResult inlineAndDecompose(Program &program) {
  for (func::FuncOp other : program.module->getOps<func::FuncOp>())
    other.setPrivate();
  program.function.setPublic();
  program.function->removeAttr(MoEDialect::followsAttrName);
  PassManager pm(program.module->getContext());
  pm.addPass(createSymbolDCEPass());
  pm.addPass(createInlinerPass());
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createDecomposePass());
  if (failed(pm.run(*program.module)))
    return failure();
  WalkResult calls = program.function.walk([](CallOpInterface call) {
    return WalkResult(call.emitOpError("cannot be inlined"));
  });
  return failure(calls.wasInterrupted());
}

llvm::Expected<Program> moe::extractProgram(ModuleOp module,
                                            StringRef function) {
  prepareContext(*module.getContext());
  Program program{module.clone()};
  program.function = program.module->lookupSymbol<func::FuncOp>(function);
  if (!program.function || !program.function.getBody().hasOneBlock())
    return llvm::createStringError("the module has no function '" + function +
                                   "' with a body of one block");
  if (llvm::Error error = captureError(
          module.getContext(), [&] { return inlineAndDecompose(program); }))
    return error;
  return program;
}

/// A user's own lookups and slices fail cleanly if they are out of bounds.
static void assertAccessesInBounds(func::FuncOp function) {
  auto name = [](Operation *op, StringRef problem) {
    return llvm::formatv("{0}: {1}", op->getName(), problem).str();
  };
  function.walk([&](RuntimeVerifiableOpInterface op) {
    OpBuilder builder(op);
    if (isa<tensor::TensorDialect>(op->getDialect()))
      op.generateRuntimeVerification(builder, op.getLoc(), name);
  });
}

static LogicalResult bufferize(Program &program) {
  MLIRContext *context = program.module->getContext();
  for (unsigned i = 0; i < program.function.getNumArguments(); ++i)
    program.function.setArgAttr(
        i, bufferization::BufferizationDialect::kWritableAttrName,
        BoolAttr::get(context, false));
  PassManager pm(context);
  pm.addPass(createNormalizePass());
  pm.addPass(createConvertToLinalgPass());
  pm.addPass(bufferization::createOneShotBufferizePass(
      {.allowReturnAllocsFromLoops = true,
       .bufferizeFunctionBoundaries = true,
       .functionBoundaryTypeConversion =
           bufferization::LayoutMapOption::IdentityLayoutMap}));
  bufferization::buildBufferDeallocationPipeline(pm);
  pm.addPass(createConvertBufferizationToMemRefPass());
  return pm.run(*program.module);
}

static LogicalResult lowerToScalars(ModuleOp module) {
  // A strided `memref.copy` would call upstream's runner library.
  module.walk([](memref::CopyOp copy) {
    OpBuilder builder(copy);
    linalg::makeMemRefCopyOp(builder, copy.getLoc(), copy.getSource(),
                             copy.getTarget());
    copy.erase();
  });
  PassManager loops(module.getContext());
  loops.addPass(createConvertLinalgToLoopsPass());
  loops.addPass(memref::createExpandStridedMetadataPass());
  loops.addPass(createLowerAffinePass());
  loops.addPass(math::createMathExpandOpsPass({{"rsqrt"}}));
  RewritePatternSet libm(module.getContext());
  populateMathToLibmConversionPatterns(libm);
  if (failed(loops.run(module)) ||
      failed(applyPatternsGreedily(module, std::move(libm))))
    return failure();

  // Nothing may fold from here on: the casts that these passes add permit a
  // rounding to be dropped.
  PassManager floats(module.getContext());
  floats.addPass(math::createMathExtendToSupportedTypes());
  floats.addPass(arith::createArithEmulateUnsupportedFloats({{"bf16"}}));
  floats.addPass(arith::createArithExpandOpsPass({.includeBf16 = true}));
  floats.addPass(createSCFToControlFlowPass());
  return floats.run(module);
}

/// Makes each failed assertion return its number, where it would abort.
static std::vector<std::string> returnFaults(func::FuncOp function) {
  ImplicitLocOpBuilder b(function.getLoc(), function);
  auto status = [&](int64_t number) -> Value {
    return arith::ConstantIntOp::create(b, number, 64);
  };
  function.walk([&](func::ReturnOp op) {
    b.setInsertionPoint(op);
    op.getOperandsMutable().append(status(0));
  });

  Block *exit = b.createBlock(&function.getBody(), function.end(),
                              b.getI64Type(), b.getLoc());
  SmallVector<Value> results;
  for (Type type : function.getResultTypes())
    results.push_back(ub::PoisonOp::create(b, type));
  results.push_back(exit->getArgument(0));
  func::ReturnOp::create(b, results);
  function.removeResAttrsAttr();
  function.setType(
      b.getFunctionType(function.getArgumentTypes(), ValueRange(results)));

  SmallVector<cf::AssertOp> assertions;
  function.walk([&](cf::AssertOp op) { assertions.push_back(op); });
  std::vector<std::string> messages;
  for (cf::AssertOp op : assertions) {
    messages.push_back(describe(op.getLoc(), op.getMsg()));
    Block *before = op->getBlock(), *after = before->splitBlock(op);
    b.setInsertionPointToEnd(before);
    cf::CondBranchOp::create(b, op.getArg(), after, ValueRange(), exit,
                             status(messages.size()));
    op.erase();
  }
  if (exit->hasNoPredecessors())
    exit->erase();
  return messages;
}

static LogicalResult convertToLLVMDialect(ModuleOp module) {
  MLIRContext *context = module.getContext();
  LowerToLLVMOptions options(context);
  options.useGenericFunctions = true;
  LLVMTypeConverter converter(context, options);
  // By now bf16 values are only moved. LLVM would move some through f32, by
  // helpers that not every host has or by instructions that flush subnormals.
  converter.addConversion([](BFloat16Type type) {
    return IntegerType::get(type.getContext(), 16);
  });

  RewritePatternSet patterns(context);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  populateFinalizeMemRefToLLVMConversionPatterns(converter, patterns);
  populateFuncToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  ub::populateUBToLLVMConversionPatterns(converter, patterns);
  LLVMConversionTarget target(*context);
  target.addLegalOp<ModuleOp>();
  if (failed(applyFullConversion(module, target, std::move(patterns))))
    return failure();
  PassManager pm(context);
  pm.addPass(createReconcileUnrealizedCastsPass());
  return pm.run(module);
}

llvm::Expected<std::vector<std::string>> moe::lowerToLLVM(Program &program) {
  ModuleOp module = *program.module;
  program.function.setName(entryName);
  assertAccessesInBounds(program.function);
  std::vector<std::string> faults;
  if (llvm::Error error = captureError(module.getContext(), [&] {
        if (failed(bufferize(program)) || failed(lowerToScalars(module)))
          return failure();
        faults = returnFaults(program.function);
        program.function = nullptr;
        return convertToLLVMDialect(module);
      }))
    return error;
  return faults;
}
