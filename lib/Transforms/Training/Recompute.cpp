// Joins the functions of a training step again, to split them by another
// policy.

#include "Step.h"
#include "moe/Dialect/Names.h"
#include "moe/Dialect/Steps.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Rewrite.h"

#include "llvm/ADT/StringMap.h"

namespace moe {
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

namespace {
/// Appends the later functions of a step to its forward function.
class Joiner {
public:
  explicit Joiner(func::FuncOp whole) : whole(whole) {
    for (auto [number, argument] : llvm::enumerate(whole.getArguments()))
      tensors[getArgumentName(whole, number)] = argument;
    withholdSaved();
  }

  LogicalResult append(func::FuncOp later);

private:
  /// Makes the saved results mere values that later arguments can name.
  void withholdSaved();

  func::FuncOp whole;
  llvm::StringMap<Value> tensors;
};
} // namespace

void Joiner::withholdSaved() {
  Operation *terminator = whole.front().getTerminator();
  BitVector isSaved(whole.getNumResults());
  for (auto [number, result] : llvm::enumerate(terminator->getOperands())) {
    std::string name = getResultName(whole, number);
    if (!StringRef(name).starts_with(savedPrefix))
      continue;
    auto carrier = result.getDefiningOp<ZeroDeadRowsOp>();
    tensors[name] = carrier ? carrier.getRows() : result;
    isSaved.set(number);
  }
  terminator->eraseOperands(isSaved);
  (void)whole.eraseResults(isSaved);
}

LogicalResult Joiner::append(func::FuncOp later) {
  IRMapping mapping;
  for (auto [number, argument] : llvm::enumerate(later.getArguments())) {
    std::string name = getArgumentName(later, number);
    Value &tensor = tensors[name];
    if (!tensor && !StringRef(name).starts_with(savedPrefix)) {
      (void)whole.insertArgument(whole.getNumArguments(), argument.getType(),
                                 later.getArgAttrDict(number),
                                 argument.getLoc());
      tensor = whole.getArguments().back();
    }
    if (!tensor || tensor.getType() != argument.getType())
      return later.emitOpError("takes '")
             << name << "' as " << argument.getType()
             << ", which no earlier function of its step has";
    mapping.map(argument, tensor);
  }

  SmallVector<ExtentPair> pairs = getEqualExtents(whole);
  auto translate = [&](Extent extent) -> std::optional<Extent> {
    if (extent.isStatic() || extent.isReceived())
      return extent;
    if (uint64_t(extent.argument) >= later.getNumArguments())
      return std::nullopt;
    std::optional<Extent> rows =
        getRows(mapping.lookup(later.getArgument(extent.argument)));
    if (!rows || llvm::MulOverflow(rows->times, extent.times, rows->times))
      return std::nullopt;
    return rows;
  };
  for (auto [a, b] : getEqualExtents(later))
    if (auto first = translate(a), second = translate(b);
        first && second && first != second)
      pairs.push_back({*first, *second});
  setEqualExtents(whole, pairs);

  Operation *terminator = whole.front().getTerminator();
  OpBuilder builder(terminator);
  for (Operation &op : later.front().without_terminator())
    builder.clone(op, mapping);
  for (auto [number, result] :
       llvm::enumerate(later.front().back().getOperands())) {
    (void)whole.insertResult(whole.getNumResults(), result.getType(),
                             later.getResultAttrDict(number));
    terminator->insertOperands(terminator->getNumOperands(),
                               mapping.lookup(result));
  }
  withholdSaved();
  return success();
}

/// `chain` starts with a forward function.
static LogicalResult splitAgain(ArrayRef<func::FuncOp> chain, Policy policy) {
  for (func::FuncOp function : chain)
    if (!function.getBody().hasOneBlock() ||
        !llvm::all_of(function.front(), canSplit))
      return function.emitOpError("is not as --moe-differentiate leaves it");
  func::FuncOp whole = chain.front();
  Joiner joiner(whole);
  Step step{whole, whole.getNumArguments(), whole.getNumResults(),
            /*defersWeights=*/chain.size() > 2};
  for (func::FuncOp later : chain.drop_front()) {
    if (failed(joiner.append(later)))
      return failure();
    later.erase();
  }
  StringRef name = whole.getName();
  name.consume_back(forwardSuffix);
  whole.setName(name);
  return success(succeeded(simplify(whole)) && succeeded(split(step, policy)));
}

namespace {
struct RecomputePass : moe::impl::RecomputePassBase<RecomputePass> {
  using RecomputePassBase::RecomputePassBase;

  LogicalResult run(ModuleOp module) {
    FailureOr<Policy> chosen = parsePolicy(policy, module.getLoc());
    if (failed(chosen))
      return failure();
    SmallVector<SmallVector<func::FuncOp>> chains;
    for (auto first : module.getOps<func::FuncOp>()) {
      if (first->hasAttr(MoEDialect::followsAttrName) || !findFollower(first))
        continue;
      chains.emplace_back();
      for (func::FuncOp next = first; next; next = findFollower(next))
        chains.back().push_back(next);
    }
    if (chains.empty())
      return emitError(
          module.getLoc(),
          "there is no training step: it needs --moe-differentiate first");
    return success(llvm::all_of(chains, [&](ArrayRef<func::FuncOp> chain) {
      return succeeded(splitAgain(chain, *chosen));
    }));
  }

  void runOnOperation() override {
    if (failed(run(getOperation())))
      signalPassFailure();
  }
};
} // namespace
