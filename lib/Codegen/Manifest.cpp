// Writes a function's entry in the manifest.

#include "Manifest.h"
#include "InPlace.h"
#include "moe/Dialect/Names.h"
#include "moe/Transforms/Extent.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
namespace json = llvm::json;

/// No tensor is larger, so the sizes of hundreds add up without overflow.
static constexpr int64_t maxTensorBytes = int64_t(1) << 52;

static json::Object describe(Extent extent) {
  json::Object object{{"times", extent.times}};
  if (!extent.isStatic())
    object["argument"] = extent.argument;
  return object;
}

static FailureOr<json::Object> describe(func::FuncOp function, Value tensor,
                                        const std::string &name) {
  auto type = cast<RankedTensorType>(tensor.getType());
  if (type.getElementType().isInteger(1) || type.getElementType().isInteger(16))
    return function.emitOpError("cannot take or give '")
           << name << "' as " << type << "; use i8, i32 or i64";
  json::Array shape;
  for (int64_t size : type.getShape())
    shape.push_back(ShapedType::isDynamic(size) ? -1 : size);
  return json::Object{{"name", name},
                      {"dtype", llvm::formatv("{0}", type.getElementType())},
                      {"shape", std::move(shape)}};
}

/// For each argument, the most rows with which every row number fits an i32.
static SmallVector<int64_t> findRowLimits(func::FuncOp function) {
  SmallVector<int64_t> limits(function.getNumArguments(), INT32_MAX);
  auto limit = [&](Value value) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    std::optional<Extent> rows = type ? getRows(value) : std::nullopt;
    if (!rows || rows->isStatic() || rows->times == 0)
      return;
    int64_t most =
        std::min<int64_t>(INT32_MAX, maxTensorBytes / getRowBytes(type));
    limits[rows->argument] =
        std::min(limits[rows->argument], most / rows->times);
  };
  llvm::for_each(function.getArguments(), limit);
  function.walk(
      [&](Operation *op) { llvm::for_each(op->getResults(), limit); });
  return limits;
}

static json::Array listOverwritten(func::FuncOp function, OpResult result) {
  json::Array numbers;
  for (BlockArgument argument : function.getArguments())
    if (canOverwrite(result, argument))
      numbers.push_back(argument.getArgNumber());
  return numbers;
}

/// The number, among the public functions, of the one that `follows` names.
static FailureOr<int64_t> findFollowed(func::FuncOp function,
                                       Attribute follows) {
  int64_t number = 0;
  for (auto earlier : function->getBlock()->getOps<func::FuncOp>()) {
    if (earlier == function)
      break;
    if (earlier.isPublic() && follows == FlatSymbolRefAttr::get(earlier))
      return number;
    number += earlier.isPublic();
  }
  return function.emitOpError("follows ")
         << follows << ", which is not a public function before it";
}

FailureOr<json::Object> moe::describeFunction(func::FuncOp function,
                                              ArrayRef<int64_t> packedBytes) {
  SmallVector<int64_t> limits = findRowLimits(function);
  json::Array arguments, results, equal;
  for (auto [number, argument] : llvm::enumerate(function.getArguments())) {
    FailureOr<json::Object> entry =
        describe(function, argument, getArgumentName(function, number));
    if (failed(entry))
      return failure();
    if (!getRows(argument)->isStatic())
      (*entry)["max_rows"] = limits[number];
    (*entry)["packed_bytes"] = packedBytes[number];
    arguments.push_back(std::move(*entry));
  }

  llvm::StringSet<> names;
  for (auto [number, result] :
       llvm::enumerate(function.front().back().getOperands())) {
    std::string name = getResultName(function, number);
    if (!names.insert(name).second)
      return function.emitOpError("has two results named '") << name << "'";
    FailureOr<json::Object> entry = describe(function, result, name);
    if (failed(entry))
      return failure();
    if (!cast<ShapedType>(result.getType()).hasStaticShape())
      (*entry)["rows"] = describe(*getRows(result));
    (*entry)["overwrites"] = listOverwritten(function, cast<OpResult>(result));
    results.push_back(std::move(*entry));
  }

  for (auto [a, b] : getEqualExtents(function))
    equal.push_back(json::Array{describe(a), describe(b)});
  json::Object object{{"name", function.getName().str()},
                      {"arguments", std::move(arguments)},
                      {"results", std::move(results)},
                      {"equal", std::move(equal)}};
  if (Attribute follows = function->getAttr(MoEDialect::followsAttrName)) {
    FailureOr<int64_t> number = findFollowed(function, follows);
    if (failed(number))
      return failure();
    object["follows"] = *number;
  }
  return object;
}
