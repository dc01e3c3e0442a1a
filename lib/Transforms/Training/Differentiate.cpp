// Adds the requested gradients to a function, and splits the step that results.

#include "../DeadRows.h"
#include "../Decompose.h"
#include "../RowOps.h"
#include "Rules.h"
#include "Step.h"
#include "moe/Dialect/Names.h"
#include "moe/Dialect/Steps.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Views.h"

#include "../MatmulStages.h"
#include "mlir/Pass/PassManager.h"
#include "moe/Transforms/Rewrite.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/GlobPattern.h"

namespace moe {
#define GEN_PASS_DEF_DIFFERENTIATEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

static constexpr StringLiteral gradientPrefix = "grad.";

namespace {
/// A function's argument or result.
struct Tensor {
  Value value;
  std::string name;
  PlacementAttr placement;
};
using Tensors = SmallVector<Tensor>;
} // namespace

static bool isFloatTensor(const Tensor &tensor) {
  auto type = dyn_cast<RankedTensorType>(tensor.value.getType());
  return type && isa<FloatType>(type.getElementType());
}

static bool matches(StringRef pattern, StringRef name) {
  std::optional<llvm::GlobPattern> glob =
      llvm::expectedToOptional(llvm::GlobPattern::create(pattern));
  return pattern == name || (glob && glob->match(name));
}

/// The float tensors that `patterns` name. Each has to name one.
static FailureOr<Tensors> select(func::FuncOp function, Tensors tensors,
                                 ArrayRef<std::string> patterns,
                                 StringRef kind) {
  llvm::erase_if(tensors, std::not_fn(isFloatTensor));
  auto names = llvm::map_range(tensors, std::mem_fn(&Tensor::name));
  for (const std::string &pattern : patterns)
    if (llvm::none_of(names,
                      [&](StringRef name) { return matches(pattern, name); }))
      return function.emitOpError("has no ")
             << kind << " named '" << pattern << "'; there "
             << (tensors.empty() ? "is none" : "are: ")
             << llvm::join(names, ", ");
  llvm::erase_if(tensors, [&](const Tensor &tensor) {
    return llvm::none_of(patterns, [&](StringRef pattern) {
      return matches(pattern, tensor.name);
    });
  });
  return tensors;
}

/// Later functions find their arguments by name.
static LogicalResult checkNames(func::FuncOp function) {
  auto check = [&](unsigned count, auto getName) -> LogicalResult {
    llvm::StringSet<> seen;
    for (unsigned number = 0; number < count; ++number) {
      std::string name = getName(function, number);
      if (StringRef(name).starts_with(savedPrefix) || !seen.insert(name).second)
        return function.emitOpError("cannot be differentiated, as the name '")
               << name << "' would stand for two tensors";
    }
    return success();
  };
  return success(
      succeeded(check(function.getNumArguments(), getArgumentName)) &&
      succeeded(check(function.getNumResults(), getResultName)));
}

/// What each rank holds of the gradient of a tensor that it holds so.
static PlacementAttr placeGradient(PlacementAttr placement) {
  Holding kind = placement.getKind();
  if (kind == Holding::Partial)
    kind = Holding::Whole;
  else if (kind == Holding::Whole && !placement.getExpertAxis())
    kind = Holding::Partial;
  return PlacementAttr::get(placement.getContext(), kind,
                            placement.getExpertAxis(),
                            placement.getTensorAxis(), placement.getBlocks());
}

static DictionaryAttr describeGradient(func::FuncOp function,
                                       const Tensor &tensor) {
  Builder b(function);
  NamedAttrList attributes;
  attributes.set(MoEDialect::nameAttrName,
                 b.getStringAttr(gradientPrefix + tensor.name));
  if (hasSeveralRanks(function))
    attributes.set(MoEDialect::placementAttrName,
                   placeGradient(tensor.placement));
  return attributes.getDictionary(b.getContext());
}

/// Appends an argument for a gradient of `tensor`.
static Value takeGradient(func::FuncOp function, const Tensor &tensor,
                          Type element) {
  auto type = cast<RankedTensorType>(tensor.value.getType());
  unsigned number = function.getNumArguments();
  (void)function.insertArgument(number, type.clone(element),
                                describeGradient(function, tensor),
                                tensor.value.getLoc());
  if (std::optional<Extent> rows = getRows(tensor.value);
      rows && type.getRank() > 0 && type.isDynamicDim(0)) {
    SmallVector<ExtentPair> pairs = getEqualExtents(function);
    pairs.push_back({*rows, {.argument = number}});
    setEqualExtents(function, pairs);
  }
  return function.getArgument(number);
}

static void giveGradient(func::FuncOp function, const Tensor &tensor,
                         Value gradient) {
  (void)function.insertResult(function.getNumResults(), gradient.getType(),
                              describeGradient(function, tensor));
  Operation *terminator = function.front().getTerminator();
  terminator->insertOperands(terminator->getNumOperands(), gradient);
}

static Value accumulateOnto(GenericBuilder &b, Value total, Value gradient) {
  if (!gradient)
    return total;
  return b.map(b.sizes(total), getElementTypeOrSelf(total), {total, gradient},
               [&](ValueRange in) { return b.add(in[0], in[1]); });
}

/// Appends the arguments, ops and results that make `function` a whole step.
static LogicalResult addGradients(func::FuncOp function, ArrayRef<Tensor> wrt,
                                  ArrayRef<Tensor> of,
                                  ArrayRef<Tensor> accumulated) {
  Block &body = function.front();
  SmallVector<Operation *> forward = listOps(body);
  Adjoints adjoints;
  for (const Tensor &argument : wrt)
    adjoints.activate(argument.value);
  adjoints.follow(forward);
  auto products = llvm::to_vector(body.getOps<ExpertMatmulOp>());
  for (auto generic : body.getOps<linalg::GenericOp>())
    if (generic.getNumResults() == 1)
      adjoints.hiddenDeadRows[generic] =
          findHidingCounts(generic.getResult(0), products);
  for (const Tensor &result : of) {
    Value gradient =
        takeGradient(function, result, getElementTypeOrSelf(result.value));
    adjoints.add(result.value, [&] { return gradient; });
  }
  GenericBuilder b(function.getLoc(), body.getTerminator());
  if (failed(adjoints.propagate(b, forward)))
    return failure();

  for (const Tensor &argument : wrt) {
    Value value = argument.value, gradient;
    Type element = getElementTypeOrSelf(value), wide = getWideType(element);
    b.setLoc(value.getLoc());
    if (llvm::any_of(accumulated,
                     [&](const Tensor &t) { return t.value == value; })) {
      Value total = takeGradient(function, argument, wide);
      gradient = accumulateOnto(b, total, adjoints.get(b, value, wide));
    } else if (!(gradient = adjoints.get(b, value))) {
      gradient = b.filled(b.sizes(value), b.getZeroAttr(element));
    }
    giveGradient(function, argument, gradient);
  }
  moveRouteWeights(ArrayRef(listOps(body)).drop_front(forward.size()));
  removeGradientMarks(function);
  return success();
}

/// Lets rules see that an element is a constant.
static void inlineSplats(linalg::GenericOp op) {
  auto builder = OpBuilder::atBlockBegin(op.getBody());
  for (OpOperand *input : op.getDpsInputOperands())
    if (TypedAttr splat =
            op.isScalar(input) ? nullptr : getSplatValue(input->get()))
      op.getMatchingBlockArgument(input).replaceAllUsesWith(
          arith::ConstantOp::create(builder, op.getLoc(), splat));
}

/// Brings a normalised function to the form that the rules expect.
static LogicalResult prepare(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitOpError("cannot be differentiated with several blocks");
  for (Operation &op : function.front()) {
    if (!canSplit(op))
      return op.emitOpError(
          "has effects, so its function cannot be differentiated");
    if (auto generic = dyn_cast<linalg::GenericOp>(op)) {
      sinkScalars(generic);
      inlineSplats(generic);
    }
  }
  RewritePatternSet patterns(function.getContext());
  populateDirectSlicePatterns(patterns);
  return simplify(function, std::move(patterns));
}

namespace {
struct DifferentiatePass : moe::impl::DifferentiatePassBase<DifferentiatePass> {
  using DifferentiatePassBase::DifferentiatePassBase;

  void getDependentDialects(DialectRegistry &registry) const override {
    DifferentiatePassBase::getDependentDialects(registry);
    buildPreparation().getDependentDialects(registry);
    registerDifferentiationRules(registry);
  }

  static OpPassManager buildPreparation() {
    OpPassManager pm(ModuleOp::getOperationName());
    buildNormalizePipeline(pm);
    return pm;
  }

  LogicalResult differentiate(func::FuncOp whole, Policy policy) {
    if (failed(prepare(whole)))
      return failure();
    Tensors arguments, results;
    for (auto [number, argument] : llvm::enumerate(whole.getArguments()))
      arguments.push_back({argument, moe::getArgumentName(whole, number),
                           getArgumentPlacement(whole, number)});
    for (auto [number, result] :
         llvm::enumerate(whole.front().back().getOperands()))
      results.push_back({result, getResultName(whole, number),
                         getResultPlacement(whole, number)});
    auto orAll = [](ArrayRef<std::string> patterns) {
      return patterns.empty() ? std::vector<std::string>{"*"} : patterns.vec();
    };
    FailureOr<Tensors> inputs, outputs, accumulated;
    if (failed(inputs =
                   select(whole, arguments, orAll(*wrt), "float argument")) ||
        failed(outputs = select(whole, results, orAll(*of), "float result")) ||
        failed(accumulated =
                   select(whole, *inputs, *accumulate, "requested gradient")) ||
        failed(addGradients(whole, *inputs, *outputs, *accumulated)) ||
        failed(checkNames(whole)) || failed(simplify(whole)))
      return failure();
    Step step{whole, unsigned(arguments.size()), unsigned(results.size()),
              deferWeights};
    pinRoundings(step);
    return success(succeeded(simplify(whole)) &&
                   succeeded(split(step, policy)));
  }

  LogicalResult run(ModuleOp module) {
    FailureOr<Policy> policy = parsePolicy(recompute, module.getLoc());
    OpPassManager preparation = buildPreparation();
    if (failed(policy) || failed(runPipeline(preparation, module)))
      return failure();
    SmallVector<func::FuncOp> chosen;
    for (auto each : module.getOps<func::FuncOp>()) {
      if (!each.isPublic() || (!function.empty() && each.getName() != function))
        continue;
      if (isPartOfStep(each))
        return each.emitOpError("is already part of a training step");
      chosen.push_back(each);
    }
    if (chosen.empty())
      return emitError(module.getLoc(), "there is no public function ")
             << (function.empty() ? "" : "'" + function + "' ")
             << "to differentiate";
    return success(llvm::all_of(chosen, [&](func::FuncOp each) {
      return succeeded(differentiate(each, *policy));
    }));
  }

  void runOnOperation() override {
    if (failed(run(getOperation())))
      signalPassFailure();
  }
};
} // namespace
