// Reads a module's manifest.

#include "Manifest.h"
#include "Error.h"
#include "Tensors.h"
#include "moe/ModuleABI.h"

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>

using namespace moe::runtime;
using nlohmann::json;

template <typename... Parts>
[[noreturn]] static void malformed(const Parts &...parts) {
  fail(MoeInvalidModule, "the module's manifest is malformed: ", parts...);
}

static int64_t readInteger(const json &object, const char *key, int64_t least,
                           int64_t most = INT64_MAX) {
  const json &value = object.at(key);
  if (!value.is_number_integer() || value.get<int64_t>() < least ||
      value.get<int64_t>() > most)
    malformed("'", key, "' is ", value.dump());
  return value;
}

static RowCount readRowCount(const json &object, const FunctionSpec &function) {
  RowCount count{.times = readInteger(object, "times", 0)};
  if (!object.contains("argument"))
    return count;
  count.argument =
      readInteger(object, "argument", 0, std::ssize(function.arguments) - 1);
  const TensorSpec &argument = function.arguments[*count.argument];
  if (argument.shape.empty())
    malformed("it counts the rows of ", argument.label, ", which has none");
  return count;
}

static TensorSpec readTensor(const json &object, const char *role) {
  TensorSpec tensor;
  object.at("name").get_to(tensor.name);
  object.at("shape").get_to(tensor.shape);
  tensor.label = concat(role, " '", tensor.name, "'");
  std::optional<DLDataType> dtype =
      parseType(object.at("dtype").get<std::string>());
  if (!dtype)
    malformed(tensor.label, " has type ", object.at("dtype").dump());
  tensor.dtype = *dtype;
  for (size_t i = tensor.isDynamic(); i < tensor.shape.size(); ++i)
    if (tensor.shape[i] < 0)
      malformed(tensor.label, " has a size of ", tensor.shape[i]);
  return tensor;
}

static TensorSpec readArgument(const json &object, DLDeviceType device) {
  TensorSpec argument = readTensor(object, "argument");
  if (argument.isDynamic())
    argument.maxRows = readInteger(object, "max_rows", 0);
  if (object.contains("packed_bytes"))
    argument.packedBytes = readInteger(object, "packed_bytes", 0);
  size_t rank = argument.shape.size();
  if (argument.packedBytes &&
      (device != kDLCPU || argument.isDynamic() || rank < 2 || rank > 3))
    malformed(argument.label, " cannot be packed");
  return argument;
}

static TensorSpec readResult(const json &object, const FunctionSpec &function) {
  TensorSpec result = readTensor(object, "result");
  if (result.isDynamic())
    result.rows = readRowCount(object.at("rows"), function);
  result.overwrites = object.value("overwrites", std::vector<size_t>());
  for (size_t argument : result.overwrites)
    if (argument >= function.arguments.size())
      malformed(result.label, " overwrites argument number ", argument);
  return result;
}

/// `manifest` has the functions before this one.
static FunctionSpec readFunction(const json &object, const Manifest &manifest) {
  FunctionSpec function;
  object.at("name").get_to(function.name);
  if (object.contains("follows"))
    function.follows =
        readInteger(object, "follows", 0, std::ssize(manifest.functions) - 1);
  for (const json &entry : object.at("arguments"))
    function.arguments.push_back(readArgument(entry, manifest.deviceType));
  for (const json &entry : object.at("results"))
    function.results.push_back(readResult(entry, function));
  for (const json &pair : object.value("equal", json::array()))
    function.equalRows.emplace_back(readRowCount(pair.at(0), function),
                                    readRowCount(pair.at(1), function));
  return function;
}

static KernelSpec::Start readStart(const json &kernel) {
  std::string start = kernel.value("start", "after");
  if (start == "after")
    return KernelSpec::Start::After;
  if (start == "early")
    return KernelSpec::Start::Early;
  if (start == "together")
    return KernelSpec::Start::Together;
  malformed("a kernel's start is '", start, "'");
}

/// The CPU target that has `features`. Each instruction set includes the
/// lesser ones, so it is known by the feature that it adds.
static std::string nameCPUTarget(const std::vector<std::string> &features) {
  constexpr std::pair<const char *, const char *> bestFirst[] = {
      {"amx-bf16", "cpu:amx"},
      {"avx512bf16", "cpu:avx512bf16"},
      {"avx512f", "cpu:avx512"},
      {"avx2", "cpu:avx2"},
      {"neon", "cpu:neon"}};
  for (auto [feature, target] : bestFirst)
    if (std::ranges::count(features, feature))
      return target;
  return "cpu";
}

static Manifest readManifest(const json &object) {
  if (object.at("abi") != MOE_ABI_VERSION)
    fail(MoeInvalidModule, "the module has ABI version ",
         object.at("abi").dump(), ", but this runtime reads version ",
         MOE_ABI_VERSION, "; compile it again");

  Manifest manifest;
  object.at("target").get_to(manifest.target);
  manifest.features = object.value("features", std::vector<std::string>());
  if (manifest.target == "cpu") {
    manifest.deviceType = kDLCPU;
    manifest.target = nameCPUTarget(manifest.features);
  } else if (manifest.target == "cuda") {
    manifest.deviceType = kDLCUDA;
    manifest.computeCapability = readInteger(object, "sm", 0, INT_MAX);
    manifest.isExact = object.value("exact_sm", false);
    manifest.target +=
        concat(":sm_", manifest.computeCapability, manifest.isExact ? "a" : "");
    for (const json &kernel : object.at("kernels"))
      manifest.kernels.push_back(
          {kernel.at("name").get<std::string>(),
           int(readInteger(kernel, "threads", 1, INT_MAX)),
           int(readInteger(kernel, "shared_bytes", 0, INT_MAX)),
           readStart(kernel)});
  } else {
    malformed("the target is '", manifest.target, "'");
  }
  for (const json &entry : object.at("functions"))
    manifest.functions.push_back(readFunction(entry, manifest));
  return manifest;
}

Manifest Manifest::parse(std::string_view text) {
  try {
    return readManifest(json::parse(text));
  } catch (const json::exception &error) {
    malformed(error.what());
  }
}
