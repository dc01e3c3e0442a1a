// Writes a function's entry in the manifest.

#include "Manifest.h"
#include "InPlace.h"
#include "moe/Dialect/Names.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Layouts.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace moe;
namespace json = llvm::json;

/// No tensor is larger, so the sizes of hundreds add up without overflow.
static constexpr int64_t maxTensorBytes = int64_t(1) << 52;

static json::Object describe(Extent extent) {
  json::Object object{{"times", extent.times}};
  if (extent.isReceived())
    object["received"] = true;
  else if (!extent.isStatic())
    object["argument"] = extent.argument;
  return object;
}

static json::Object describe(PlacementAttr placement) {
  json::Object object{{"kind", stringifyEnum(placement.getKind())},
                      {"blocks", placement.getBlocks()}};
  if (placement.getExpertAxis())
    object["expert_axis"] = *placement.getExpertAxis();
  if (placement.getTensorAxis())
    object["tensor_axis"] = *placement.getTensorAxis();
  return object;
}

static json::Object describeLayout(AllToAllOp op) {
  Cuts cuts(op);
  json::Object object{
      {"ranks", op.getRanks()},   {"stride", op.getStride()},
      {"tokens", op.getTokens()}, {"experts", op.getExpertsPerRank()},
      {"chunks", cuts.chunks},    {"groups", cuts.groups}};
  Extent sent = *getRows(findSentRows(op));
  if (op.getCounts()) {
    object["sent_rows"] = describe(sent);
    object["choices"] = op.getChoices();
  } else {
    object["fixed_rows"] = sent.times / op.getRanks();
  }
  return object;
}

/// What is likeliest to differ between two programs with the same tensors.
static json::Object listFacts(func::FuncOp function) {
  SmallVector<std::string> topK, experts, exchanges;
  for (auto route : function.getOps<RouteOp>())
    if (groupsProducts(route.getCounts())) {
      topK.push_back(std::to_string(route.getIds().getType().getDimSize(1)));
      experts.push_back(std::to_string(route.getExperts()));
    }
  for (auto exchange : function.getOps<AllToAllOp>())
    exchanges.push_back(llvm::formatv("{0}", exchange.getRows().getType()));
  return json::Object{
      {"top_k", llvm::join(topK, ", ")},
      {"experts on a rank", llvm::join(experts, ", ")},
      {"exchanged rows", llvm::join(exchanges, ", ")},
      {"pipeline", llvm::formatv("{0}", Attribute(getPipeline(function)))}};
}

static json::Object describeCollectives(func::FuncOp function, GridAttr grid,
                                        int64_t maxReceiveRows) {
  json::Array sums, layouts;
  for (auto sum : function.getOps<AllReduceOp>())
    sums.push_back(json::Object{{"ranks", sum.getRanks()},
                                {"rows", describe(*getRows(sum))}});
  for (AllToAllOp exchange : listLayouts(function))
    layouts.push_back(describeLayout(exchange));
  std::string program;
  llvm::raw_string_ostream stream(program);
  stream << Attribute(grid);
  function.print(stream,
                 OpPrintingFlags().enableDebugInfo(false).useLocalScope());
  return json::Object{{"hash", llvm::utohexstr(llvm::xxh3_64bits(program),
                                               /*LowerCase=*/true, 16)},
                      {"facts", listFacts(function)},
                      {"max_receive_rows", maxReceiveRows},
                      {"sums", std::move(sums)},
                      {"layouts", std::move(layouts)}};
}

void moe::describeGrid(ModuleOp module, json::Object &manifest) {
  if (GridAttr grid = getGrid(module); grid.countRanks() > 1)
    manifest["grid"] = json::Object{{"expert", grid.getExpert()},
                                    {"tensor", grid.getTensor()},
                                    {"sequence", grid.getSequence()}};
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

/// For each argument and then for the receive bound, the most rows with which
/// every row number fits an i32.
static SmallVector<int64_t> findRowLimits(func::FuncOp function) {
  SmallVector<int64_t> limits(function.getNumArguments() + 1, INT32_MAX);
  for (unsigned number = 0; number < function.getNumArguments(); ++number)
    if (auto stated = function.getArgAttrOfType<IntegerAttr>(
            number, MoEDialect::maxRowsAttrName))
      limits[number] = std::min(limits[number], stated.getInt());
  auto limit = [&](Value value) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    std::optional<Extent> rows = type ? getRows(value) : std::nullopt;
    if (!rows || rows->isStatic() || rows->times == 0)
      return;
    int64_t most =
        std::min<int64_t>(INT32_MAX, maxTensorBytes / getRowBytes(type));
    int64_t &known =
        rows->isReceived() ? limits.back() : limits[rows->argument];
    known = std::min(known, most / rows->times);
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
  GridAttr grid = getGrid(function->getParentOfType<ModuleOp>());
  json::Array arguments, results, equal;
  for (auto [number, argument] : llvm::enumerate(function.getArguments())) {
    FailureOr<json::Object> entry =
        describe(function, argument, getArgumentName(function, number));
    if (failed(entry))
      return failure();
    if (!getRows(argument)->isStatic())
      (*entry)["max_rows"] = limits[number];
    (*entry)["packed_bytes"] = packedBytes[number];
    if (grid.countRanks() > 1)
      (*entry)["placement"] = describe(getArgumentPlacement(function, number));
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
    if (grid.countRanks() > 1)
      (*entry)["placement"] = describe(getResultPlacement(function, number));
    results.push_back(std::move(*entry));
  }

  for (auto [a, b] : getEqualExtents(function))
    equal.push_back(json::Array{describe(a), describe(b)});
  json::Object object{{"name", function.getName().str()},
                      {"arguments", std::move(arguments)},
                      {"results", std::move(results)},
                      {"equal", std::move(equal)}};
  if (llvm::any_of(llvm::make_pointer_range(function.front()), isCollective))
    object["collectives"] = describeCollectives(function, grid, limits.back());
  if (Attribute follows = function->getAttr(MoEDialect::followsAttrName)) {
    FailureOr<int64_t> number = findFollowed(function, follows);
    if (failed(number))
      return failure();
    object["follows"] = *number;
  }
  return object;
}
