// The compiler's C API.

#include "moe-c/Compiler.h"
#include "Status.h"
#include "moe/Checkpoint/Files.h"
#include "moe/Driver/IRFile.h"
#include "moe/Import/Import.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

#include <mutex>

using namespace llvm;
using namespace moe;

/// Each has a context of its own, since a context frees nothing while it lives.
struct MoeIR {
  /// Turns a failure of `body` into a status, with the diagnostics before it.
  MoeStatus run(function_ref<Error()> body) {
    std::scoped_lock lock(mutex);
    diagnostics.clear();
    Error error = body();
    return error ? makeRefusal(diagnostics + toString(std::move(error)))
                 : nullptr;
  }

  Error parse(StringRef text) {
    return IRFile::parse({text, "<input>"}, log, IRFile::Threading::DISABLED)
        .moveInto(file);
  }

  void takeContents(mlir::ModuleOp other) const {
    file->getModule().getBodyRegion().takeBody(other.getBodyRegion());
    file->getModule()->setAttrs(other->getAttrDictionary());
  }

  std::mutex mutex;
  std::string diagnostics;
  raw_string_ostream log{diagnostics};
  std::unique_ptr<IRFile> file;
};

static MoeStatus refuseNull(const char *name) {
  return makeRefusal(formatv("'{0}' is null", name));
}

static Expected<Output> convertOutput(MoeOutput output) {
  switch (output) {
  case MoeOutputModule:
    return Output::SharedObject;
  case MoeOutputLLVM:
    return Output::LLVM;
  case MoeOutputPTX:
    return Output::PTX;
  case MoeOutputPlan:
    return Output::Plan;
  }
  return makeError("'output' is {0}, which is no MoeOutput", int(output));
}

static void registerPassesOnce() {
  static std::once_flag once;
  std::call_once(once, [] {
    registerPasses();
    mlir::registerCanonicalizerPass();
    mlir::registerCSEPass();
    mlir::registerInlinerPass();
    mlir::registerSymbolDCEPass();
  });
}

static MoeStatus create(MoeIR **out, function_ref<Error(MoeIR &)> fill) {
  if (!out)
    return refuseNull("out");
  auto ir = std::make_unique<MoeIR>();
  MoeStatus status = ir->run([&] { return fill(*ir); });
  *out = status ? nullptr : ir.release();
  return status;
}

static Expected<DType> convertType(StringRef name) {
  if (std::optional<DType> dtype = parseDType(name.upper()))
    return *dtype;
  return makeError("'{0}' is not an element type", name);
}

static Expected<mlir::OwningOpRef<mlir::ModuleOp>>
importBlock(mlir::MLIRContext &context, const MoeImport &block) {
  if (!block.config || (block.numWeights && !block.weights))
    return makeError("'{0}' is null", block.config ? "weights" : "config");
  std::vector<TensorDescription> tensors;
  for (const MoeWeight &weight : ArrayRef(block.weights, block.numWeights)) {
    if (!weight.name || weight.ndim < 0 || (weight.ndim && !weight.shape))
      return makeError("weight number {0} lacks a name or a shape",
                       tensors.size());
    Expected<DType> dtype = convertType(weight.dtype);
    if (!dtype)
      return dtype.takeError();
    tensors.push_back({weight.name, *dtype, {}});
    tensors.back().shape.assign(weight.shape, weight.shape + weight.ndim);
  }
  ImportOptions options{.layer = block.layer,
                        .stack = StringRef(block.stack).str(),
                        .routerLogits = block.routerLogits != 0,
                        .asModule = block.asModule != 0,
                        .training = block.training != 0};
  if (block.prefix)
    options.prefix = block.prefix;
  if (block.dtype)
    if (Error error = convertType(block.dtype).moveInto(options.dtype))
      return error;
  return importLayer(context, block.config, tensors, options);
}

MoeStatus moeIRParse(const void *bytes, size_t size, MoeIR **out) {
  return create(out, [&](MoeIR &ir) {
    return bytes ? ir.parse({static_cast<const char *>(bytes), size})
                 : makeError("'bytes' is null");
  });
}

MoeStatus moeIRImport(const MoeImport *block, MoeIR **out) {
  return create(out, [&](MoeIR &ir) -> Error {
    if (!block)
      return makeError("'block' is null");
    cantFail(ir.parse(""));
    auto module = importBlock(*ir.file->getModule().getContext(), *block);
    if (!module)
      return module.takeError();
    ir.takeContents(**module);
    return Error::success();
  });
}

void moeIRDestroy(MoeIR *ir) { delete ir; }

MoeStatus moeIRPrint(MoeIR *ir, int generic, MoeBytesCallback *receive,
                     void *context) {
  if (!ir || !receive)
    return refuseNull(ir ? "receive" : "ir");
  std::string text;
  {
    std::scoped_lock lock(ir->mutex);
    raw_string_ostream stream(text);
    ir->file->getModule().print(
        stream, mlir::OpPrintingFlags().printGenericOpForm(generic));
  }
  receive(context, text.data(), text.size());
  return nullptr;
}

MoeStatus moeIRRunPasses(MoeIR *ir, const char *pipeline) {
  if (!ir || !pipeline)
    return refuseNull(ir ? "pipeline" : "ir");
  registerPassesOnce();
  return ir->run([&]() -> Error {
    mlir::ModuleOp module = ir->file->getModule();
    auto pm = mlir::PassManager::on<mlir::ModuleOp>(
        module.getContext(), mlir::PassManager::Nesting::Implicit);
    if (failed(mlir::parsePassPipeline(pipeline, pm, ir->log)))
      return makeError("'{0}' is not a pipeline of passes", pipeline);
    mlir::OwningOpRef<mlir::ModuleOp> copy = module.clone();
    if (failed(pm.run(*copy)))
      return makeError("cannot run '{0}'", pipeline);
    ir->takeContents(*copy);
    return Error::success();
  });
}

MoeStatus moeIRCompile(MoeIR *ir, const MoeCompileOptions *options,
                       MoeBytesCallback *receive, void *context) {
  if (!ir || !options || !receive)
    return refuseNull(!ir ? "ir" : !options ? "options" : "receive");
  std::string code;
  MoeStatus status = ir->run([&]() -> Error {
    Expected<Output> output = convertOutput(options->output);
    if (!output)
      return output.takeError();
    auto resolved =
        CompileOptions::get(options->target ? options->target : "cpu",
                            options->tuningPath, options->gpu, ir->log);
    if (!resolved)
      return resolved.takeError();
    return compileOrExplain(ir->file->getModule(), *resolved, *output)
        .moveInto(code);
  });
  if (!status)
    receive(context, code.data(), code.size());
  return status;
}
