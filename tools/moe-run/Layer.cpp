// Opens a layer from IR or from a compiled module.

#include "Layer.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/BinaryFormat/ELF.h"

#include <chrono>

using namespace llvm;
using namespace moe;

Error Layer::parse(MemoryBufferRef contents) {
  if (Error error = IRFile::parse(contents).moveInto(file))
    return error;
  source = file->getModule();
  return Error::success();
}

Error Layer::compile(const CompileOptions &options) {
  tuning = options.tuning;
  auto bytes = compileOrExplain(source, options, Output::SharedObject);
  if (!bytes)
    return bytes.takeError();
  return load(*bytes);
}

Error Layer::load(StringRef bytes) {
  MoeModule *loaded;
  MoeStatus status =
      moeModuleLoadFromMemory(bytes.data(), bytes.size(), &loaded);
  module.reset(loaded);
  return toError(status);
}

/// `cpu` and `cuda` stand for any of their kind. After Hopper, an `a` changes
/// nothing in a module.
static bool isCompiledFor(StringRef actual, StringRef requested) {
  StringRef kind = actual.split(':').first;
  return requested == kind || requested == actual ||
         (kind == "cuda" && actual != "cuda:sm_90" &&
          requested == actual.str() + "a");
}

Error Layer::openCompiled(MemoryBufferRef contents,
                          const LayerOptions &options) {
  StringRef path = contents.getBufferIdentifier(), target = options.target;
  bool differentiates = options.gradients && options.gradients->isRequested();
  if (differentiates || !options.tuningPath.empty())
    return makeError("'{0}' is compiled already; give {1} to moe-compile", path,
                     differentiates ? "--grad" : "--tuning");
  if (Error error = load(contents.getBuffer()))
    return createFileError(path, std::move(error));
  if (!target.empty() && !isCompiledFor(getTarget(), target))
    return makeError("'{0}' was compiled for {1}, but --target is {2}", path,
                     getTarget(), target);
  return parse(
      {moeModuleGetInfo(getModule())->source, "<the module's source>"});
}

Error Layer::openIR(MemoryBufferRef contents, const LayerOptions &options) {
  if (Error error = parse(contents))
    return error;
  auto compileOptions = CompileOptions::get(
      options.target.empty() ? "cpu" : options.target, options.tuningPath);
  if (!compileOptions)
    return compileOptions.takeError();
  auto start = std::chrono::steady_clock::now();
  if (options.gradients)
    if (Error error = options.gradients->apply(source, options.function))
      return error;
  if (Error error = compile(*compileOptions))
    return error;
  compileMilliseconds = std::chrono::duration<double, std::milli>(
                            std::chrono::steady_clock::now() - start)
                            .count();
  return Error::success();
}

Error Layer::selectLike(const Layer &original) {
  std::vector<const MoeFunction *> functions;
  for (const Step::Function &function : original.step.functions)
    if (auto op = source.lookupSymbol<mlir::func::FuncOp>(function.getName());
        op && op.isPublic())
      if (Error error = toError(moeModuleFindFunction(
              getModule(), function.getInfo().name, &functions.emplace_back())))
        return error;
  return select(functions);
}

Error Layer::select(ArrayRef<const MoeFunction *> functions) {
  if (Error error = Step::link(functions, source).moveInto(step))
    return error;
  // A missing GPU should show before gigabytes of weights are read.
  return toError(moeModulePrepare(getModule(), getDevice()));
}

Expected<Layer> Layer::open(MemoryBufferRef contents,
                            const LayerOptions &options) {
  bool isCompiled = contents.getBufferIdentifier().ends_with(".so") ||
                    contents.getBuffer().starts_with(ELF::ElfMagic);
  Layer layer;
  if (Error error = isCompiled ? layer.openCompiled(contents, options)
                               : layer.openIR(contents, options))
    return error;
  auto functions = selectFunctions(layer.getModule(), options.function);
  if (!functions)
    return functions.takeError();
  if (Error error = layer.select(*functions))
    return error;
  return layer;
}

Expected<Layer> Layer::compileSibling(mlir::ModuleOp source,
                                      const CompileOptions &options) const {
  Layer sibling;
  sibling.source = source;
  if (Error error = sibling.compile(options))
    return error;
  if (Error error = sibling.selectLike(*this))
    return error;
  return sibling;
}

Expected<Layer> Layer::loadSibling(mlir::ModuleOp source,
                                   StringRef bytes) const {
  Layer sibling;
  sibling.source = source;
  if (Error error = sibling.load(bytes))
    return error;
  if (Error error = sibling.selectLike(*this))
    return error;
  return sibling;
}
