// Opens a layer from IR or from a compiled module.

#include "Layer.h"

#include "moe/Checkpoint/Files.h"

#include "mlir/Parser/Parser.h"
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

Error Layer::parseOriginal() {
  StringRef text = getOriginalText(source);
  if (text.empty())
    return Error::success();
  original = mlir::parseSourceString<mlir::ModuleOp>(text, source.getContext(),
                                                     "<the original layer>");
  return original ? Error::success()
                  : makeError("the layer's original is not valid IR");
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

static Error checkTeam(const Team &team, const Grid &grid, StringRef target) {
  int started = team.getSize(), needed = grid.countRanks();
  if (started == needed)
    return Error::success();
  std::string command = "one process";
  if (needed > 1)
    command = formatv("`mpirun -n {0} moe-run ...`", needed);
  if (needed > 1 && target.starts_with("cuda"))
    command += formatv(", `srun -n {0} moe-run ...` or `torchrun --no-python "
                       "--nproc-per-node {0} moe-run ...`",
                       needed);
  if (needed == 1)
    command += formatv(", or give --expert-parallel {0}", started);
  return makeError("the layer is for {0} rank{1} ({2}), but {3} {4} started; "
                   "start {5}",
                   needed, needed == 1 ? "" : "s", grid.describe(), started,
                   started == 1 ? "was" : "were", command);
}

static bool isCompiled(MemoryBufferRef contents) {
  return contents.getBufferIdentifier().ends_with(".so") ||
         contents.getBuffer().starts_with(ELF::ElfMagic);
}

Expected<DLDeviceType> Layer::findDeviceType(StringRef path, StringRef target) {
  if (!target.empty() || path == "-")
    return target.starts_with("cuda") ? kDLCUDA : kDLCPU;
  auto contents = readInput(path);
  // Missing IR is best reported once the ranks can talk.
  if (!contents && !path.ends_with(".so")) {
    consumeError(contents.takeError());
    return kDLCPU;
  }
  if (!contents)
    return contents.takeError();
  if (!isCompiled(**contents))
    return kDLCPU;
  Layer layer;
  if (Error error = layer.load((*contents)->getBuffer()))
    return createFileError(path, std::move(error));
  return layer.getDevice().device_type;
}

Error Layer::openCompiled(MemoryBufferRef contents,
                          const LayerOptions &options) {
  StringRef path = contents.getBufferIdentifier(), target = options.target;
  if (!options.tuningPath.empty())
    return refuseForCompiled(path, "tuning");
  if (Error error = load(contents.getBuffer()))
    return createFileError(path, std::move(error));
  if (!target.empty() && !isCompiledFor(getTarget(), target))
    return makeError("'{0}' was compiled for {1}, but --target is {2}", path,
                     getTarget(), target);
  if (options.program)
    if (Error error = options.program->checkCompiled(path, getGrid()))
      return error;
  if (Error error = checkTeam(*team, getGrid(), getTarget()))
    return error;
  return parse(
      {moeModuleGetInfo(getModule())->source, "<the module's source>"});
}

Error Layer::openIR(MemoryBufferRef contents, const LayerOptions &options) {
  if (Error error = parse(contents))
    return error;
  auto compileOptions = CompileOptions::get(
      options.target.empty() ? "cpu" : options.target, options.tuningPath, gpu);
  if (!compileOptions)
    return compileOptions.takeError();
  auto start = std::chrono::steady_clock::now();
  if (options.program)
    if (Error error = options.program->apply(source, options.function))
      return error;
  if (Error error = checkTeam(*team, readGrid(source), options.target))
    return error;
  if (Error error = compile(*compileOptions))
    return error;
  compileMilliseconds = std::chrono::duration<double, std::milli>(
                            std::chrono::steady_clock::now() - start)
                            .count();
  return Error::success();
}

Error Layer::selectLike(const Layer &model) {
  gpu = model.gpu;
  std::vector<const MoeFunction *> functions;
  for (const Step::Function &function : model.step.functions)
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
  Layer layer;
  layer.team = options.team;
  layer.gpu = options.gpu;
  if (Error error = isCompiled(contents) ? layer.openCompiled(contents, options)
                                         : layer.openIR(contents, options))
    return error;
  if (Error error = layer.parseOriginal())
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
