// Follows an argument's uses to learn what it holds. The layer may have been
// decomposed, as differentiating does.

#include "Roles.h"
#include "Step.h"

#include "moe/Dialect/Names.h"
#include "moe/Dialect/Ranks.h"

#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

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

static PlacementAttr getPlacement(BlockArgument argument) {
  return getArgumentPlacement(getFunction(argument), argument.getArgNumber());
}

static bool isGradient(BlockArgument argument) {
  return getPrimalName(
             getArgumentName(getFunction(argument), argument.getArgNumber()))
      .has_value();
}

bool moe::isActivation(BlockArgument argument) {
  if (hasDynamicShape(argument) ||
      getPlacement(argument).getKind() == Holding::Tokens)
    return true;
  // With a fixed number of tokens, the ops have to tell.
  return llvm::any_of(argument.getUses(), [](OpOperand &use) {
    return isa<DispatchOp, CombineOp>(use.getOwner()) ||
           (isa<GateOp, GatherOp, ExpertMatmulOp>(use.getOwner()) &&
            use.getOperandNumber() == 0);
  });
}

bool moe::holdsExperts(BlockArgument argument) {
  return llvm::any_of(findUses(argument), [](OpOperand *use) {
    auto matmul = dyn_cast<ExpertMatmulOp>(use->getOwner());
    return matmul && (use->get() == matmul.getWeights() ||
                      use->get() == matmul.getBias());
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

/// The ranks that each sum a part of the products in which `use` has the values
/// of `argument`. It can tell unless the matrices were reshaped on the way.
static int64_t countDepthSlices(BlockArgument argument, OpOperand &use) {
  std::optional<unsigned> cut = getPlacement(argument).getTensorAxis();
  auto given = cast<ShapedType>(argument.getType());
  auto used = cast<ShapedType>(use.get().getType());
  if (!cut || given.getShape().take_back(2) != used.getShape().take_back(2))
    return 1;
  int64_t axis = *cut + used.getRank() - given.getRank();
  bool isDepth;
  if (auto matmul = dyn_cast<ExpertMatmulOp>(use.getOwner())) {
    isDepth = axis == (matmul.getLayout() == Layout::OutIn ? 2 : 1);
  } else {
    auto op = cast<linalg::LinalgOp>(use.getOwner());
    SmallVector<unsigned> loops;
    op.getReductionDims(loops);
    isDepth = axis >= 0 && llvm::any_of(loops, [&](unsigned loop) {
                return op.getMatchingIndexingMap(&use)
                    .getResult(axis)
                    .isFunctionOfDim(loop);
              });
  }
  return isDepth ? getGrid(getFunction(argument)->getParentOfType<ModuleOp>())
                       .getTensor()
                 : 1;
}

/// Whether `argument` reaches the results through selections alone.
static bool onlyRanks(BlockArgument argument) {
  SetVector<Value> values;
  values.insert(argument);
  bool ranks = false;
  for (size_t i = 0; i < values.size(); ++i)
    for (Operation *nested : values[i].getUsers()) {
      Operation *user = argument.getOwner()->findAncestorOpInBlock(*nested);
      if (isa<func::ReturnOp>(user))
        return false;
      if (isa<TopKOp>(user))
        ranks = true;
      else if (!isa<tensor::DimOp>(user))
        values.insert_range(user->getResults());
    }
  return ranks;
}

static double chooseDeviation(BlockArgument argument) {
  // Large enough for a check to notice a lost bias, and small beside logits.
  constexpr double biasDeviation = 0.1;
  if (isActivation(argument) || isGradient(argument))
    return 1;
  auto type = cast<ShapedType>(argument.getType());
  // A selection bias is added to scores, which are near 1 / E.
  auto getSelectionDeviation = [&] {
    return biasDeviation / double(type.getNumElements());
  };
  if (type.getRank() == 1 && onlyRanks(argument))
    return getSelectionDeviation();
  for (OpOperand *use : findUses(argument)) {
    if (auto gate = dyn_cast<GateOp>(use->getOwner())) {
      if (use->get() == gate.getExpertScale())
        return 1;
      if (use->get() == gate.getSelectionBias())
        return getSelectionDeviation();
    }
    // A weight that has been broadcast over tokens is a bias or a scale.
    if (hasDynamicShape(use->get()))
      continue;
    if (std::optional<double> fanIn = getFanIn(*use))
      return 1 / std::sqrt(std::max(*fanIn, 1.0) *
                           countDepthSlices(argument, *use));
  }
  return biasDeviation;
}

/// One token in this many draws 0, and is masked.
constexpr int64_t maskBound = 8;
/// Any seed is valid.
constexpr int64_t seedBound = 1 << 16;

/// The same as `getBound`, for an element that a body takes.
static std::optional<int64_t> getElementBound(BlockArgument element) {
  if (element.use_empty()) // It only gives a size.
    return INT64_MAX;
  if (llvm::all_of(element.getUsers(), llvm::IsaPred<arith::CmpIOp>))
    return maskBound;
  auto check = dyn_cast<CheckIndexOp>(*element.user_begin());
  if (!element.hasOneUse() || !check || check.getKind() != IndexKind::Expert)
    return std::nullopt;
  return getConstantIntValue(check.getBound());
}

/// Whether what `op` reads can only end up in floats, and never in an index.
static bool onlyMakesFloats(tensor::ExtractOp op) {
  auto generic = op->getParentOfType<linalg::GenericOp>();
  SetVector<Operation *> later;
  getForwardSlice(op.getResult(), &later);
  return generic && llvm::none_of(later, llvm::IsaPred<tensor::ExtractOp>) &&
         llvm::all_of(generic.getResultTypes(), [](Type type) {
           return isa<FloatType>(getElementTypeOrSelf(type));
         });
}

/// A bound for integers from 0 on that suit `use`, if it takes expert ids, a
/// mask or a seed.
static std::optional<int64_t> getBound(OpOperand &use) {
  return TypeSwitch<Operation *, std::optional<int64_t>>(use.getOwner())
      .Case<DispatchOp, RouteOp>([](auto op) { return op.getExperts(); })
      .Case([&](GateOp gate) {
        if (use.get() == gate.getGivenIds())
          return gate.getNumExperts();
        return use.get() == gate.getMask() ? maskBound : seedBound;
      })
      .Case([](MaskOp) { return maskBound; })
      .Case([](RandomOp) { return seedBound; })
      .Case([&](linalg::GenericOp op) {
        return getElementBound(op.getMatchingBlockArgument(&use));
      })
      .Case([](tensor::ExtractOp op) {
        return onlyMakesFloats(op) ? std::optional(seedBound) : std::nullopt;
      })
      .Default(std::nullopt);
}

static std::optional<int64_t> findBound(Value argument) {
  int64_t least = INT64_MAX;
  for (OpOperand &use : argument.getUses()) {
    if (std::optional<int64_t> bound = getBound(use))
      least = std::min(least, *bound);
    else if (!isa<tensor::DimOp, func::ReturnOp>(use.getOwner()))
      return std::nullopt;
  }
  return least == INT64_MAX ? std::nullopt : std::optional(least);
}

std::optional<RandomValues>
moe::chooseRandomValues(BlockArgument argument, DType dtype, uint64_t seed) {
  if (canConvert(dtype, DType::F32))
    return RandomValues::normal(dtype, chooseDeviation(argument), seed);
  if (std::optional<int64_t> bound = findBound(argument))
    return RandomValues::below(dtype, *bound, seed);
  return std::nullopt;
}
