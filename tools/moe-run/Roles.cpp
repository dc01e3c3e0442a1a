// Follows an argument's uses to learn what it holds.

#include "Roles.h"

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace mlir;
using namespace moe;

/// Whether `op` only moves, converts or rescales its operands' elements.
static bool passesValuesOn(Operation *op) {
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return structured.getNumReductionLoops() == 0;
  return isa_and_present<tensor::TensorDialect>(op->getDialect()) ||
         op->hasTrait<OpTrait::Elementwise>();
}

/// The uses of `argument`, and then of the tensors that pass its values on.
static SmallVector<OpOperand *> findUses(Value argument) {
  SmallVector<OpOperand *> uses;
  SetVector<Value> values;
  values.insert(argument);
  for (size_t i = 0; i < values.size(); ++i) {
    for (OpOperand &use : values[i].getUses()) {
      uses.push_back(&use);
      Operation *user = use.getOwner();
      if (auto call = dyn_cast<func::CallOp>(user)) {
        auto callee = cast<func::FuncOp>(call.resolveCallable());
        if (!callee.isExternal())
          values.insert(callee.getArgument(use.getOperandNumber()));
      } else if (passesValuesOn(user)) {
        for (Value result : user->getResults())
          if (isa<TensorType>(result.getType()))
            values.insert(result);
      }
    }
  }
  return uses;
}

static bool hasDynamicShape(Value value) {
  auto type = dyn_cast<ShapedType>(value.getType());
  return type && !type.hasStaticShape();
}

bool moe::isActivation(Value argument) {
  if (hasDynamicShape(argument))
    return true;
  // With a fixed number of tokens, the ops have to tell.
  return llvm::any_of(argument.getUses(), [](OpOperand &use) {
    return isa<DispatchOp, CombineOp>(use.getOwner()) ||
           (isa<GateOp, ExpertMatmulOp>(use.getOwner()) &&
            use.getOperandNumber() == 0);
  });
}

/// The number of products that are summed, if `use` is a factor of a matmul.
static std::optional<double> getFanIn(OpOperand &use) {
  if (auto matmul = dyn_cast<ExpertMatmulOp>(use.getOwner())) {
    if (&use != &matmul.getWeightsMutable())
      return std::nullopt;
    return matmul.getRows().getType().getDimSize(1);
  }
  auto op = dyn_cast<linalg::LinalgOp>(use.getOwner());
  if (!op || op.getNumDpsInputs() < 2 || !op.isDpsInput(&use) ||
      op.getNumReductionLoops() == 0)
    return std::nullopt;
  SmallVector<unsigned> loops;
  op.getReductionDims(loops);
  double fanIn = 1;
  for (unsigned loop : loops)
    fanIn *= std::max<int64_t>(op.getStaticLoopRanges()[loop], 1);
  return fanIn;
}

double moe::chooseDeviation(Value argument) {
  // Large enough for a check to notice a lost bias, and small beside logits.
  constexpr double biasDeviation = 0.1;
  if (isActivation(argument))
    return 1;
  for (OpOperand *use : findUses(argument)) {
    if (auto gate = dyn_cast<GateOp>(use->getOwner())) {
      if (use->get() == gate.getExpertScale())
        return 1;
      if (use->get() == gate.getSelectionBias()) // Scores are near 1 / E.
        return biasDeviation / gate.getNumExperts();
    }
    // A weight that has been broadcast over tokens is a bias or a scale.
    if (hasDynamicShape(use->get()))
      continue;
    if (std::optional<double> fanIn = getFanIn(*use))
      return 1 / std::sqrt(std::max(*fanIn, 1.0));
  }
  return biasDeviation;
}

std::optional<int64_t> moe::findExpertCount(Value argument) {
  int64_t experts = INT64_MAX;
  for (Operation *user : argument.getUsers()) {
    if (auto dispatch = dyn_cast<DispatchOp>(user))
      experts = std::min<int64_t>(experts, dispatch.getExperts());
    else if (auto gate = dyn_cast<GateOp>(user))
      experts = std::min(experts, gate.getNumExperts());
    else if (!isa<tensor::DimOp, func::ReturnOp>(user))
      return std::nullopt;
  }
  return experts == INT64_MAX ? std::nullopt : std::optional(experts);
}
