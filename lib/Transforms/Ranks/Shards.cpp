// Finds the tensors that differ between the shards of a batch.

#include "Partition.h"

#include "moe/Transforms/Operands.h"

using namespace mlir;
using namespace moe;

static bool hasRows(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type && type.getRank() > 0;
}

Dimension moe::findTokens(func::FuncOp function) {
  Dimension tokens;
  for (Value argument : function.getArguments())
    if (hasRows(argument) && ShapedType::isDynamic(Axis{argument}.getSize()))
      tokens.add({argument});
  for (Operation &op : function.front())
    if (isa<GatherOp, RouteOp, TopKOp>(op))
      tokens.add({op.getOperand(0)});
  // A dense function with static shapes shows them only in what it returns.
  auto results = function.front().back().getOperands();
  if (auto first = llvm::find_if(results, hasRows);
      tokens.getAxes().empty() && first != results.end())
    tokens.add({*first});
  return tokens;
}

/// Whether the body holds the rounds of `moe.random`, whose products are wide.
static bool drawsNoise(linalg::GenericOp op) {
  return op.walk([](arith::MulUIExtendedOp) { return WalkResult::interrupt(); })
      .wasInterrupted();
}

static bool isSeedArgument(Value value) {
  return isa<BlockArgument>(value) &&
         value.getType() ==
             RankedTensorType::get(2, IntegerType::get(value.getContext(), 64));
}

LogicalResult moe::placeTensors(func::FuncOp function, GridAttr grid) {
  SetVector<Value> seeds;
  for (auto op : function.getOps<linalg::GenericOp>()) {
    if (!drawsNoise(op))
      continue;
    SetVector<Value> captured;
    getUsedValuesDefinedAbove(op.getRegion(), captured);
    captured.remove_if(std::not_fn(isSeedArgument));
    if (captured.empty() && grid.countShards() > 1)
      return emitError(op.getLoc(), "each shard would draw the same noise, as "
                                    "its seed is not an argument");
    seeds.insert_range(captured);
  }
  Dimension tokens = findTokens(function);
  auto place = [&](Value value, Holding otherwise) {
    bool isTokens =
        tokens.contains(value) ||
        (hasRows(value) && ShapedType::isDynamic(Axis{value}.getSize()));
    return PlacementAttr::get(function.getContext(),
                              isTokens ? Holding::Tokens : otherwise);
  };
  for (auto [number, value] : llvm::enumerate(function.getArguments()))
    if (isa<RankedTensorType>(value.getType()))
      function.setArgAttr(
          number, MoEDialect::placementAttrName,
          place(value, seeds.contains(value) ? Holding::Seed : Holding::Whole));
  for (auto [number, value] :
       llvm::enumerate(function.front().back().getOperands()))
    if (isa<RankedTensorType>(value.getType()))
      function.setResultAttr(number, MoEDialect::placementAttrName,
                             place(value, Holding::Local));
  return success();
}

DenseSet<Value> moe::findShardValues(func::FuncOp function) {
  DenseSet<Value> values;
  for (auto [number, argument] : llvm::enumerate(function.getArguments()))
    if (getArgumentPlacement(function, number).getKind() != Holding::Whole)
      values.insert(argument);
  for (Operation &op : function.front())
    if (llvm::any_of(getInputs(&op),
                     [&](Value input) { return values.contains(input); }))
      values.insert_range(op.getResults());
  return values;
}
