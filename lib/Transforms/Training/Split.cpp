// Cuts a step into its forward function, its backward function, and perhaps a
// function for the weights' gradients.

#include "../DeadRows.h"
#include "../Generics.h"
#include "../Matchers.h"
#include "Step.h"
#include "moe/Dialect/Names.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Rewrite.h"

#include <numeric>

using namespace mlir;
using namespace moe;

namespace {
/// A tensor at the edge of a function.
struct Port {
  Value value;
  std::string name;
  /// What `value` travels as, if not as itself.
  Value carrier = value;
  DictionaryAttr attributes = nullptr;

  DictionaryAttr getAttributes() const {
    NamedAttrList all(attributes);
    all.set(MoEDialect::nameAttrName,
            StringAttr::get(value.getContext(), name));
    return all.getDictionary(value.getContext());
  }
};
using Ports = SmallVector<Port>;
} // namespace

static SmallVector<Value> getValues(ArrayRef<Port> ports) {
  return llvm::map_to_vector(ports,
                             [](const Port &port) { return port.value; });
}

/// Callers have no tensors of i1 or i16. Dead rows are hidden, which spares the
/// stage that makes `value` from computing them.
static Value buildCarrier(Value value, ArrayRef<ExpertMatmulOp> products) {
  GenericBuilder b(value.getLoc(), value.getDefiningOp()->getNextNode());
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!type)
    return value;
  if (type.getElementType().isInteger(1) || type.getElementType().isInteger(16))
    return b.convertAll(value, b.getI32Type());
  if (type.getRank() != 2 || type.isDynamicDim(1) || !isStageFloat(value) ||
      isCollective(value.getDefiningOp()))
    return value;
  b.setInsertionPoint(value.getParentBlock()->getTerminator());
  Value counts = findHidingCounts(value, products);
  return counts ? hideDeadRows(b, value, counts) : value;
}

/// An argument whose rows are all that `ops` need may give way to another.
static Value findStandIn(Value argument, const OpSet &ops,
                         ArrayRef<Port> others) {
  if (!llvm::all_of(argument.getUsers(), [&](Operation *user) {
        auto dim = dyn_cast<tensor::DimOp>(user);
        return (dim && dim.getConstantIndex() == 0) ||
               !ops.contains(
                   argument.getParentBlock()->findAncestorOpInBlock(*user));
      }))
    return nullptr;
  for (const Port &other : others)
    if (other.value != argument && haveSameRows(other.value, argument) &&
        !getRows(other.value)->isStatic())
      return other.value;
  return nullptr;
}

/// Ties each argument's rows to those of one that counts the same tokens.
static SmallVector<ExtentPair> relateRows(ArrayRef<Port> arguments) {
  auto getExtent = [](const Port &port) {
    auto type = dyn_cast<RankedTensorType>(port.value.getType());
    return type && type.getRank() > 0 && type.isDynamicDim(0)
               ? getRows(port.value)
               : std::nullopt;
  };
  SmallVector<ExtentPair> pairs;
  for (auto [number, port] : llvm::enumerate(arguments)) {
    std::optional<Extent> rows = getExtent(port);
    if (!rows)
      continue;
    Extent own{.argument = int64_t(number)};
    if (rows->isStatic() || rows->isReceived()) {
      pairs.push_back({own, *rows});
      continue;
    }
    const Port *unit = &port;
    for (const Port &other : llvm::reverse(arguments))
      if (std::optional<Extent> theirs = getExtent(other);
          theirs && theirs->argument == rows->argument &&
          theirs->times <= getExtent(*unit)->times)
        unit = &other;
    int64_t times = getExtent(*unit)->times,
            common = std::gcd(times, rows->times);
    if (unit != &port && common > 0)
      pairs.push_back({{own.argument, times / common},
                       {unit - arguments.data(), rows->times / common}});
  }
  return pairs;
}

/// Copies what computes `results` from `arguments` into a function before
/// `whole`. With `prunes` it leaves out the arguments that it does not need.
static func::FuncOp extract(func::FuncOp whole, const Twine &name,
                            Ports arguments, ArrayRef<Port> results,
                            bool prunes) {
  auto carriers = [](ArrayRef<Port> ports) {
    return llvm::map_to_vector(ports,
                               [](const Port &port) { return port.carrier; });
  };
  SmallVector<Value> returned = carriers(results);
  OpSet ops = findProducers(returned, getValues(arguments));
  llvm::MapVector<Value, Value> standIns;
  if (prunes) {
    llvm::DenseSet<Value> used(llvm::from_range, returned);
    for (Operation *op : ops)
      used.insert_range(getInputs(op));
    llvm::erase_if(arguments, [&](const Port &port) {
      return !used.contains(port.value);
    });
    for (size_t i = 0; i < arguments.size();) {
      Value value = arguments[i].value;
      Value standIn = llvm::is_contained(returned, value)
                          ? nullptr
                          : findStandIn(value, ops, arguments);
      if (!standIn) {
        ++i;
        continue;
      }
      standIns[value] = standIn;
      arguments.erase(&arguments[i]);
    }
  }

  GenericBuilder b(whole.getLoc(), whole);
  auto function = func::FuncOp::create(
      b, name.str(),
      b.getFunctionType(ValueRange(carriers(arguments)), ValueRange(returned)));
  b.setInsertionPointToStart(function.addEntryBlock());
  IRMapping mapping;
  for (auto [number, port] : llvm::enumerate(arguments)) {
    function.setArgAttrs(number, port.getAttributes());
    Value argument = function.getArgument(number);
    argument.setLoc(port.value.getLoc());
    if (argument.getType() != port.value.getType())
      argument = b.convertAll(argument, getElementTypeOrSelf(port.value));
    mapping.map(port.value, argument);
  }
  for (auto [value, standIn] : llvm::reverse(standIns))
    mapping.map(value, mapping.lookup(standIn));
  for (Operation &op : whole.front())
    if (ops.contains(&op))
      b.clone(op, mapping);
  for (auto [number, port] : llvm::enumerate(results)) {
    function.setResultAttrs(number, port.getAttributes());
    returned[number] = mapping.lookup(port.carrier);
  }
  func::ReturnOp::create(b, returned);
  setEqualExtents(function, relateRows(arguments));
  if (Attribute pipeline = whole->getAttr(MoEDialect::pipelineAttrName))
    function->setAttr(MoEDialect::pipelineAttrName, pipeline);
  return function;
}

namespace {
/// Cuts one function in two. The first results and arguments go to the first.
class Splitter {
public:
  Splitter(func::FuncOp whole, unsigned firstSaved)
      : whole(whole), nextSaved(firstSaved) {
    for (auto [number, argument] : llvm::enumerate(whole.getArguments()))
      arguments.push_back({argument, getArgumentName(whole, number), argument,
                           whole.getArgAttrDict(number)});
    for (auto [number, result] :
         llvm::enumerate(whole.front().back().getOperands()))
      results.push_back({result, getResultName(whole, number), result,
                         whole.getResultAttrDict(number)});
  }

  /// Names the values of `early` ops that the `late` results need.
  Ports save(const OpSet &early, ArrayRef<Port> late, Policy policy,
             bool pinnedOnly) {
    auto products = llvm::filter_to_vector(
        whole.getOps<ExpertMatmulOp>(),
        [&](Operation *op) { return early.contains(op); });
    Builder b(whole);
    DictionaryAttr attributes;
    if (hasSeveralRanks(whole))
      attributes = b.getDictionaryAttr(
          b.getNamedAttr(MoEDialect::placementAttrName,
                         b.getAttr<PlacementAttr>(Holding::Local)));
    Ports saved;
    for (Value value : chooseSaved(early, getValues(late), policy, pinnedOnly))
      saved.push_back({value, (savedPrefix + Twine(nextSaved++)).str(),
                       buildCarrier(value, products), attributes});
    return saved;
  }

  func::FuncOp whole;
  unsigned nextSaved;
  Ports arguments, results;
};
} // namespace

static Ports concatenate(std::initializer_list<ArrayRef<Port>> lists) {
  Ports all;
  for (ArrayRef<Port> list : lists)
    llvm::append_range(all, list);
  return all;
}

static void follow(func::FuncOp later, StringRef earlier) {
  later->setAttr(MoEDialect::followsAttrName,
                 FlatSymbolRefAttr::get(later.getContext(), earlier));
}

/// Leaves the outer products, and what reads them, to a function `name`.
static LogicalResult deferWeights(func::FuncOp backward, unsigned firstSaved,
                                  const Twine &name) {
  OpSet early;
  auto isLate = [&](Value value) {
    return value.getDefiningOp() && !early.contains(value.getDefiningOp());
  };
  for (Operation &op : backward.front().without_terminator())
    if (!isa<OuterProductOp>(op) && !matchOuterProduct(&op) &&
        llvm::none_of(getInputs(&op), isLate))
      early.insert(&op);
  Splitter splitter(backward, firstSaved);
  Ports first, second;
  for (const Port &result : splitter.results)
    (isLate(result.value) ? second : first).push_back(result);
  Ports saved =
      splitter.save(early, second, Policy::None, /*pinnedOnly=*/false);
  if (second.empty() || (first.empty() && saved.empty()))
    return success();

  func::FuncOp inputs =
      extract(backward, backward.getName(), splitter.arguments,
              concatenate({first, saved}), /*prunes=*/true);
  func::FuncOp weights =
      extract(backward, name, concatenate({splitter.arguments, saved}), second,
              /*prunes=*/true);
  inputs->setAttr(MoEDialect::followsAttrName,
                  backward->getAttr(MoEDialect::followsAttrName));
  follow(weights, inputs.getName());
  backward.erase();
  return success(succeeded(simplify(inputs)) && succeeded(simplify(weights)));
}

LogicalResult moe::split(const Step &step, Policy policy) {
  func::FuncOp whole = step.function;
  std::string name = whole.getName().str();
  constexpr StringLiteral backwardSuffix = "_backward",
                          weightsSuffix = "_weight_gradients";
  for (StringRef suffix : {forwardSuffix, backwardSuffix, weightsSuffix})
    if (SymbolTable::lookupSymbolIn(whole->getParentOp(), name + suffix.str()))
      return whole.emitOpError("cannot be differentiated, as the name '")
             << name << suffix << "' is taken";

  Splitter splitter(whole, 0);
  ArrayRef<Port> arguments = splitter.arguments, results = splitter.results;
  ArrayRef<Port> inputs = arguments.take_front(step.inputs),
                 outputs = results.take_front(step.outputs),
                 gradients = results.drop_front(step.outputs);
  Ports saved = splitter.save(findProducers(getValues(outputs)), gradients,
                              policy, /*pinnedOnly=*/true);
  func::FuncOp forward =
      extract(whole, name + forwardSuffix, Ports(inputs),
              concatenate({outputs, saved}), /*prunes=*/false);
  setEqualExtents(forward,
                  llvm::filter_to_vector(
                      getEqualExtents(whole), [&](const ExtentPair &pair) {
                        return std::max(pair.first.argument,
                                        pair.second.argument) < step.inputs;
                      }));
  func::FuncOp backward =
      extract(whole, name + backwardSuffix,
              concatenate({inputs, saved, arguments.drop_front(step.inputs)}),
              gradients, /*prunes=*/true);
  follow(backward, forward.getName());
  whole.erase();
  if (failed(simplify(forward)) || failed(simplify(backward)))
    return failure();
  return step.defersWeights
             ? deferWeights(backward, splitter.nextSaved, name + weightsSuffix)
             : success();
}
