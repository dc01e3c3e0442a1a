// Chooses what one function of a step saves for the next.

#include "../Matchers.h"
#include "MinimumCut.h"
#include "Rules.h"
#include "Step.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Selections.h"
#include "moe/Transforms/Views.h"

#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace moe;

FailureOr<Policy> moe::parsePolicy(StringRef name, Location loc) {
  if (auto policy = llvm::StringSwitch<std::optional<Policy>>(name)
                        .Case("none", Policy::None)
                        .Case("activation", Policy::Activation)
                        .Case("elementwise", Policy::Elementwise)
                        .Default(std::nullopt))
    return *policy;
  return emitError(loc, "there is no recompute policy '")
         << name << "'; choose none, activation or elementwise";
}

OpSet moe::findProducers(ValueRange values, ValueRange given) {
  OpSet ops;
  llvm::DenseSet<Value> known(llvm::from_range, given);
  SmallVector<Value> pending(values);
  while (!pending.empty()) {
    Value value = pending.pop_back_val();
    Operation *op = value.getDefiningOp();
    if (op && !known.contains(value) && ops.insert(op).second)
      llvm::append_range(pending, getInputs(op));
  }
  return ops;
}

/// Whether repeating `op` costs no pass over memory, once it is fused. A route
/// is repeated too, as a caller's slots and counts could not be trusted.
static bool isAlwaysRepeated(Operation *op) {
  Value result = op->getResult(0);
  if (!isa<TensorType>(result.getType()))
    return op->getNumRegions() == 0;
  std::optional<Copy> copy = matchCopy(result);
  return isa<GatherOp, RouteOp, ZeroDeadRowsOp>(op) || getSplatValue(result) ||
         op->hasTrait<OpTrait::ConstantLike>() || (copy && copy->isExact);
}

/// Whether `op` gives other bits where a selection depends on it, since that
/// keeps every rounding and allows no approximation.
static bool isExactOnlyForSelections(linalg::GenericOp op) {
  return op
      .walk([&](Operation *inner) {
        bool rounds =
            llvm::any_of(inner->getResultTypes(), isNarrow) &&
            !isa<arith::SelectOp, RoundedOp>(inner) &&
            !(isa<arith::TruncFOp>(inner) &&
              llvm::all_of(inner->getUsers(),
                           llvm::IsaPred<RoundedOp, linalg::YieldOp>));
        bool mayApproximate = isa<math::ExpOp, arith::DivFOp>(inner) &&
                              isNarrow(getElementTypeOrSelf(op.getType(0)));
        return WalkResult(failure(rounds || mayApproximate));
      })
      .wasInterrupted();
}

namespace {
/// The values that late ops read, and those that they could be computed from.
class Candidates {
public:
  Candidates(const OpSet &early, ValueRange results, Policy policy)
      : early(early), policy(policy) {
    auto isEarly = [&](Value value) {
      return early.contains(value.getDefiningOp());
    };
    if (results.empty())
      return;
    Block *body = results.front().getParentBlock();
    selecting = findSelectingOps(body->getParentOp());
    OpSet needed = findProducers(results);
    values.insert_range(llvm::make_filter_range(results, isEarly));
    for (Operation &op : *body)
      if (needed.contains(&op) && !early.contains(&op))
        for (Value input : getInputs(&op))
          if (isEarly(input))
            values.insert(input);
    read = values.size();
    for (size_t i = 0; i < values.size(); ++i)
      if (Operation *op = values[i].getDefiningOp(); canRepeat(op))
        for (Value input : getInputs(op))
          if (isEarly(input))
            values.insert(input);
  }

  bool canRepeat(Operation *op) const {
    if (isViewOp(op) || isAlwaysRepeated(op))
      return true;
    auto generic = dyn_cast<linalg::GenericOp>(op);
    if (policy == Policy::None || !generic || !generic.isAllParallelLoops() ||
        (selecting.contains(op) && isExactOnlyForSelections(generic)))
      return false;
    auto isEarlyProduct = [&](Operation *user) {
      return early.contains(user) &&
             (isa<ExpertMatmulOp>(user) || matchContraction(user));
    };
    // A sort of the routes is too dear to repeat only for what it drops.
    return llvm::none_of(
               getInputs(op),
               [](Value input) { return input.getDefiningOp<RouteOp>(); }) &&
           (policy == Policy::Elementwise ||
            llvm::none_of(op->getUsers(), isEarlyProduct));
  }

  SetVector<Value> values;
  size_t read = 0; ///< The first values, which late ops read.

private:
  const OpSet &early;
  Policy policy;
  SetVector<Operation *> selecting;
};
} // namespace

static bool isPinned(Value value) {
  auto result = dyn_cast<OpResult>(getViewRoot(value));
  if (!result || !isNarrow(getElementTypeOrSelf(value)) ||
      isCollective(result.getOwner()))
    return true;
  auto generic = dyn_cast<linalg::GenericOp>(result.getOwner());
  return generic && (generic.getNumReductionLoops() != 0 ||
                     generic.getBody()
                         ->back()
                         .getOperand(result.getResultNumber())
                         .getDefiningOp<RoundedOp>());
}

static void pin(OpResult value) {
  Operation *op = value.getOwner();
  GenericBuilder b(op->getLoc(), op->getNextNode());
  if (auto generic = dyn_cast<linalg::GenericOp>(op)) {
    Operation *yield = generic.getBody()->getTerminator();
    b.setInsertionPoint(yield);
    OpOperand &element = yield->getOpOperand(value.getResultNumber());
    return element.set(RoundedOp::create(b, element.get()));
  }
  auto uses = llvm::to_vector(llvm::make_pointer_range(value.getUses()));
  Value pinned =
      b.map(b.sizes(value), getElementTypeOrSelf(value), {value},
            [&](ValueRange in) { return RoundedOp::create(b, in[0]); });
  for (OpOperand *use : uses)
    use->set(pinned);
}

void moe::pinRoundings(const Step &step) {
  ValueRange results = func::FuncOp(step.function).front().back().getOperands();
  OpSet early = findProducers(results.take_front(step.outputs));
  Candidates candidates(early, results.drop_front(step.outputs),
                        Policy::Elementwise);
  for (Value value : candidates.values)
    if (Operation *op = value.getDefiningOp();
        !isViewOp(op) && !isAlwaysRepeated(op) && !isPinned(value))
      pin(cast<OpResult>(value));
}

/// In bytes, for a typical number of tokens.
static int64_t estimateCost(Value value, bool pinnedOnly) {
  constexpr int64_t tokens = 4096, mostBytes = int64_t(1) << 44;
  constexpr int64_t lastResort = mostBytes << 10;
  auto type = dyn_cast<RankedTensorType>(value.getType());
  Operation *op = value.getDefiningOp(),
            *root = getViewRoot(value).getDefiningOp();
  // Other views hold no less than what they view, and would have to be copied.
  if (!type || !root || isAlwaysRepeated(root) ||
      (isViewOp(op) && !isa<tensor::ExtractSliceOp>(op)) ||
      (pinnedOnly && !isPinned(value)))
    return lastResort;
  std::optional<Extent> rows = getRows(value);
  if (!rows || !resolveView(value) || !type.getElementType().isIntOrFloat())
    return mostBytes;
  double bytes = double(rows->times) * (rows->isStatic() ? 1 : tokens) *
                 double(getRowBytes(type));
  return int64_t(std::clamp<double>(bytes, 1, mostBytes));
}

SmallVector<Value> moe::chooseSaved(const OpSet &early, ValueRange results,
                                    Policy policy, bool pinnedOnly) {
  Candidates candidates(early, results, policy);
  llvm::DenseMap<Value, unsigned> numbers;
  for (auto [number, value] : llvm::enumerate(candidates.values))
    numbers[value] = number;
  SmallVector<CutNode> nodes;
  for (auto [number, value] : llvm::enumerate(candidates.values)) {
    Operation *op = value.getDefiningOp();
    CutNode &node = nodes.emplace_back();
    node.cost = estimateCost(value, pinnedOnly);
    node.isSource = !candidates.canRepeat(op);
    node.isSink = number < candidates.read;
    for (Value input : getInputs(op))
      if (!node.isSource && numbers.contains(input))
        node.inputs.push_back(numbers[input]);
  }
  auto saved = llvm::map_to_vector(findMinimumCut(nodes), [&](unsigned number) {
    return candidates.values[number];
  });
  llvm::sort(saved, [](Value a, Value b) {
    if (a.getDefiningOp() != b.getDefiningOp())
      return a.getDefiningOp()->isBeforeInBlock(b.getDefiningOp());
    return cast<OpResult>(a).getResultNumber() <
           cast<OpResult>(b).getResultNumber();
  });
  return saved;
}
