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

/// The same, but `absent` if there is no such key.
static int64_t readOptional(const json &object, const char *key, int64_t absent,
                            int64_t least, int64_t most = INT64_MAX) {
  return object.contains(key) ? readInteger(object, key, least, most) : absent;
}

static RowCount readRowCount(const json &object, const FunctionSpec &function) {
  RowCount count{.times = readInteger(object, "times", 0),
                 .isReceived = object.value("received", false)};
  if (!object.contains("argument"))
    return count;
  count.argument =
      readInteger(object, "argument", 0, std::ssize(function.arguments) - 1);
  const TensorSpec &argument = function.arguments[*count.argument];
  if (argument.shape.empty())
    malformed("it counts the rows of ", argument.label, ", which has none");
  return count;
}

/// In the order of MoeHolding.
constexpr std::string_view holdingNames[] = {"whole", "tokens", "local",
                                             "partial", "seed"};

static MoePlacement readPlacement(const json &object, int64_t dimensions) {
  std::string kind = object.at("kind");
  const auto *found = std::ranges::find(holdingNames, kind);
  if (found == std::end(holdingNames))
    malformed("a placement's kind is '", kind, "'");
  return {MoeHolding(found - holdingNames),
          int(readOptional(object, "expert_axis", -1, -1, dimensions - 1)),
          int(readOptional(object, "tensor_axis", -1, -1, dimensions - 1)),
          readOptional(object, "blocks", 1, 1)};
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
  if (object.contains("placement"))
    tensor.placement =
        readPlacement(object.at("placement"), std::ssize(tensor.shape));
  return tensor;
}

static TensorSpec readArgument(const json &object, DLDeviceType device) {
  TensorSpec argument = readTensor(object, "argument");
  if (argument.isDynamic())
    argument.maxRows = readInteger(object, "max_rows", 0);
  argument.packedBytes = readOptional(object, "packed_bytes", 0, 0);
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

/// The most of anything that a layout or a grid cuts into parts.
constexpr int64_t maxParts = 1 << 20;

static LayoutSpec readLayout(const json &object, const FunctionSpec &function) {
  LayoutSpec layout{{.ranks = readInteger(object, "ranks", 1, maxParts),
                     .stride = readOptional(object, "stride", 1, 1, maxParts),
                     .chunks = readOptional(object, "chunks", 1, 1, INT_MAX),
                     .groups = readOptional(object, "groups", 1, 1, INT_MAX),
                     .tokens = object.value("tokens", false)}};
  if (object.contains("fixed_rows")) {
    layout.shape.fixedRows = readInteger(object, "fixed_rows", 0, INT32_MAX);
    return layout;
  }
  layout.shape.experts = readInteger(object, "experts", 1, INT_MAX);
  layout.sentRows = readRowCount(object.at("sent_rows"), function);
  layout.choices = readOptional(object, "choices", 1, 1);
  return layout;
}

static std::string describe(const MoePlacement &placement) {
  std::string text(holdingNames[placement.kind]);
  if (placement.expertAxis >= 0)
    text += concat(", expert_axis = ", placement.expertAxis);
  if (placement.tensorAxis >= 0)
    text += concat(", tensor_axis = ", placement.tensorAxis);
  if (placement.blocks != 1)
    text += concat(", blocks = ", placement.blocks);
  return concat("<", text, ">");
}

/// Causes come before their effects, since an error shows only the first few.
static std::string listFields(const json &object, const FunctionSpec &function,
                              const MoeGrid &grid) {
  std::string fields;
  auto add = [&](const std::string &name, const auto &...value) {
    fields += concat(name, "\t", value..., "\n");
  };
  add("the function", "'", function.name, "'");
  add("the grid", grid.expert, " x ", grid.tensor,
      grid.sequence ? " with sequence parallelism" : "");
  const json &collectives = object.at("collectives");
  const json facts = collectives.value("facts", json::object());
  for (const auto &[name, value] : facts.items())
    add(concat("'", name, "'"),
        value.is_string() ? value.get<std::string>() : value.dump());
  auto addTensors = [&](const std::vector<TensorSpec> &tensors,
                        const json &entries) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::string &label = tensors[i].label;
      add("the type of " + label, entries[i].at("dtype").get<std::string>());
      add("the shape of " + label, describeShape(tensors[i].shape));
      add("the placement of " + label, describe(tensors[i].placement));
    }
  };
  addTensors(function.arguments, object.at("arguments"));
  addTensors(function.results, object.at("results"));
  add("the list of exchanges",
      collectives.value("layouts", json::array()).dump());
  add("the list of sums", collectives.value("sums", json::array()).dump());
  add("the program's hash", collectives.at("hash").get<std::string>());
  return fields;
}

/// FNV-1a, which unlike std::hash is the same in every build.
static uint64_t hashText(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : text)
    hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

static void readCollectives(const json &object, const MoeGrid &grid,
                            FunctionSpec &function) {
  const json &entry = object.at("collectives");
  function.maxReceiveRows =
      std::min(function.maxReceiveRows,
               readOptional(entry, "max_receive_rows", INT64_MAX, 0));
  CollectiveSpec &collectives = function.collectives.emplace();
  for (const json &layout : entry.value("layouts", json::array()))
    collectives.layouts.push_back(readLayout(layout, function));
  for (const json &sum : entry.value("sums", json::array()))
    collectives.sums.push_back({readInteger(sum, "ranks", 1, maxParts),
                                readRowCount(sum.at("rows"), function)});
  collectives.fields = listFields(object, function, grid);
  collectives.fingerprint = hashText(collectives.fields);
}

bool CollectiveSpec::isRagged() const {
  return std::ranges::any_of(layouts, [](const LayoutSpec &layout) {
    return !layout.shape.fixedRows;
  });
}

bool CollectiveSpec::isStatic() const {
  return !isRagged() &&
         std::ranges::all_of(sums, &RowCount::isStatic, &SumSpec::rows);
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
  if (object.contains("collectives"))
    readCollectives(object, manifest.grid, function);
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
  if (object.contains("grid")) {
    const json &grid = object.at("grid");
    manifest.grid = {int(readOptional(grid, "expert", 1, 1, maxParts)),
                     int(readOptional(grid, "tensor", 1, 1, maxParts)),
                     grid.value("sequence", false)};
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
