// Reads a model's config, picks its family and imports one layer.

#include "moe/Import/Import.h"

#include "Emit.h"

#include "moe/Checkpoint/Files.h"

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"

using namespace llvm;
using namespace moe;
using namespace moe::importer;

/// A config and those nested in it, down to the language model's.
using ConfigChain = SmallVector<const json::Object *>;

static ConfigChain findConfigs(const json::Object &top, StringRef stack) {
  ConfigChain configs = {&top};
  for (const std::string &key :
       {stack.str() + "_config", std::string("text_config")})
    if (const json::Object *nested = configs.back()->getObject(key))
      configs.push_back(nested);
  return configs;
}

static Expected<const Family *> findFamily(const json::Object &top,
                                           StringRef stack) {
  // Any multimodal wrapper will do, if its language model is known.
  SmallVector<StringRef> types;
  ConfigChain configs = findConfigs(top, "");
  for (const json::Object *config : reverse(configs))
    if (std::optional<StringRef> type = config->getString("model_type"))
      types.push_back(*type);
  if (types.empty())
    return makeError("'model_type' is missing, or is not a string");

  for (StringRef type : types) {
    SmallVector<StringRef> stacks;
    for (const Family &family : getFamilies()) {
      if (!is_contained(split(family.types, '|'), type))
        continue;
      if (stack.empty() || stack == family.stack)
        return &family;
      stacks.push_back(family.stack);
    }
    if (!stacks.empty())
      return makeError("model type '{0}' has no stack '{1}'; {2}", type, stack,
                       stacks.front().empty()
                           ? "leave out --stack"
                           : "it has " + join(stacks, " and "));
  }
  return makeError("model type '{0}' is not a known MoE family; "
                   "`moe-import --list` names those",
                   types.front());
}

static std::optional<std::string> findQuantization(const ConfigChain &configs) {
  for (const json::Object *config : configs) {
    for (StringRef key :
         {"quantization_config", "compression_config", "quantization"}) {
      const json::Object *settings = config->getObject(key);
      if (!settings || settings->empty())
        continue;
      SmallVector<StringRef> words;
      for (StringRef detail : {"quant_method", "quant_algo", "format"})
        if (std::optional<StringRef> word = settings->getString(detail))
          words.push_back(*word);
      return words.empty() ? ("see '" + key + "'").str() : join(words, ", ");
    }
  }
  return std::nullopt;
}

static Expected<DType> readDType(const ConfigChain &configs) {
  for (const json::Object *fields : reverse(configs)) {
    Config config(*fields, /*layer=*/0);
    Word setting("dtype|torch_dtype", std::nullopt);
    if (!config.get(setting))
      continue;
    constexpr DType dtypes[] = {DType::F32, DType::BF16, DType::F16};
    size_t choice = config.choose(setting, {"float32", "bfloat16", "float16"});
    if (Error error = config.takeError())
      return makeError("{0}; choose with --dtype", toString(std::move(error)));
    return dtypes[choice];
  }
  return DType::F32;
}

/// The ops' verifiers judge what is left, such as groups that fit no experts.
static Error verify(mlir::ModuleOp module) {
  std::string reason;
  mlir::ScopedDiagnosticHandler handler(
      module.getContext(),
      [&](mlir::Diagnostic &diagnostic) { reason = diagnostic.str(); });
  if (failed(mlir::verify(module)))
    return makeError("describes an impossible layer: {0}", reason);
  return Error::success();
}

using Imported = Expected<mlir::OwningOpRef<mlir::ModuleOp>>;

/// `openWeights` is null for a model that has none.
static Imported importFrom(mlir::MLIRContext &context, const json::Object &top,
                           StringRef configName,
                           function_ref<Expected<Checkpoint>()> openWeights,
                           const ImportOptions &options) {
  auto inConfig = [&](Error error) {
    return createFileError(configName, std::move(error));
  };
  const Family *family;
  if (Error error = findFamily(top, options.stack).moveInto(family))
    return inConfig(std::move(error));
  ConfigChain configs = findConfigs(top, family->stack);

  bool hasWeights = bool(openWeights);
  if (std::optional<std::string> format = findQuantization(configs);
      format && (hasWeights || !options.dtype))
    return inConfig(makeError(
        "the model is quantised ({0}), which is not supported yet{1}", *format,
        hasWeights ? "" : "; --dtype imports a float layer of its size"));

  Expected<Layer> layer = describeLayer(*family, *configs.back(), options);
  if (!layer)
    return inConfig(layer.takeError());

  Weights weights;
  if (hasWeights) {
    Expected<Checkpoint> checkpoint = openWeights();
    if (!checkpoint)
      return checkpoint.takeError();
    if (Error error = findWeights(*checkpoint, *family, *layer, options)
                          .moveInto(weights))
      return error;
  } else {
    Expected<DType> dtype = options.dtype ? *options.dtype : readDType(configs);
    if (!dtype)
      return inConfig(dtype.takeError());
    weights = assumeWeights(*dtype, *family, *layer, options);
  }

  mlir::OwningOpRef<mlir::ModuleOp> module =
      emitLayer(context, *layer, weights);
  if (Error error = ::verify(*module))
    return inConfig(std::move(error));
  return module;
}

Imported moe::importLayer(mlir::MLIRContext &context, StringRef folder,
                          const ImportOptions &options) {
  if (!sys::fs::is_directory(folder))
    return makeError("'{0}' is not a folder; give the local folder that holds "
                     "config.json",
                     folder);
  std::string configPath = joinPath(folder, "config.json");
  Expected<json::Object> top = readJsonObject(configPath);
  if (!top)
    return top.takeError();
  if (!Checkpoint::hasWeights(folder))
    return importFrom(context, *top, configPath, nullptr, options);
  return importFrom(
      context, *top, configPath, [&] { return Checkpoint::open(folder); },
      options);
}

Imported moe::importLayer(mlir::MLIRContext &context, StringRef config,
                          ArrayRef<TensorDescription> tensors,
                          const ImportOptions &options) {
  constexpr StringLiteral configName = "config";
  Expected<json::Object> top = parseJsonObject(config);
  if (!top)
    return createFileError(configName, top.takeError());
  if (tensors.empty())
    return importFrom(context, *top, configName, nullptr, options);
  return importFrom(
      context, *top, configName,
      [&] { return Checkpoint::describe("tensors", tensors); }, options);
}

void moe::printModelTypes(raw_ostream &stream) {
  std::vector<std::string> lines;
  for (const Family &family : getFamilies())
    for (StringRef type : split(family.types, '|'))
      lines.push_back(family.stack.empty()
                          ? type.str()
                          : (type + " --stack " + family.stack).str());
  sort(lines);
  for (const std::string &line : lines)
    stream << line << '\n';
}
