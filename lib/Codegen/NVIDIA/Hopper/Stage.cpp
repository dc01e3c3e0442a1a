// Inspects a matmul stage's operands, epilogue and readers.

#include "Stage.h"
#include "../../RowStage.h"
#include "../Groups.h"
#include "moe/Transforms/Lanes.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

/// Of 16-bit elements, in 16 bytes.
static constexpr int64_t chunkElements = 8;

static bool hasAlignedRows(const StridedView &view, int64_t columnStride = 1) {
  auto isAligned = [](int64_t elements) {
    return elements % chunkElements == 0;
  };
  return view.strides.back() == columnStride && isAligned(view.offset) &&
         llvm::all_of(ArrayRef(view.strides).drop_back(), isAligned);
}

/// Whether the host knows the address of `root`, which a constant's is not.
static bool isInMemory(Value root) {
  return !root.getDefiningOp() || isStage(root.getDefiningOp());
}

static std::string findObstacle(MatmulStageOp op, const MatmulPlan &plan) {
  if (op.getBatchInvariant())
    return "a selection reads it, so it keeps one order of summation";
  if (!plan.usesTensorCores)
    return llvm::formatv("wgmma needs rows and weights of one 16-bit type, but "
                         "they are {0} and {1}",
                         plan.lhs, plan.weight);
  if (plan.experts > mostGroups)
    return llvm::formatv("it has {0} experts, and the limit is {1}",
                         plan.experts, mostGroups);
  if (plan.depth % chunkElements || !hasAlignedRows(*resolveView(op.getLhs())))
    return llvm::formatv("its rows of {0} elements are not whole, aligned runs "
                         "of 16 bytes",
                         plan.depth);
  for (Value weights : op.getWeights().take_front(plan.interleaved ? 1 : 2)) {
    StridedView view = *resolveView(weights);
    if (!isInMemory(view.root))
      return "its weights are constants";
    if (!hasAlignedRows(view, plan.interleaved ? 2 : 1))
      return llvm::formatv("the rows of its weights {0} are not dense, or do "
                           "not start at multiples of 16 bytes",
                           weights.getType());
  }
  return "";
}

static int estimateWork(Operation *op) {
  if (op->hasTrait<OpTrait::IsTerminator>() ||
      op->hasTrait<OpTrait::ConstantLike>())
    return 0;
  if (isa<math::ExpOp, arith::DivFOp>(op))
    return 4;
  return isa<math::MathDialect>(op->getDialect()) ? 20 : 1;
}

Stage::Stage(MatmulStageOp op)
    : MatmulPlan(op), op(op), result(getElementTypeOrSelf(op.getType(0))),
      obstacle(findObstacle(op, *this)) {
  Operation *producer = getViewRoot(op.getLhs()).getDefiningOp();
  copiesRows = op.getSources() || !producer || !isStage(producer);
  op.getBody()->walk([&](Operation *inner) {
    epilogueWork += estimateWork(inner);
    looksUp |= inner->getNumRegions() != 0;
  });
  constexpr int mostUnrolledWork = 80;
  finishesInRegisters = !looksUp && epilogueWork <= mostUnrolledWork &&
                        width * sizeOf(result) % 16 == 0;
}

std::optional<Stage> Stage::getChainable() const {
  auto second = dyn_cast_or_null<MatmulStageOp>(getNextStage(op));
  if (!second || second.getLhs() != op.getResult(0) || !op->hasOneUse() ||
      second.getSources() || second.getCounts() != op.getCounts() ||
      !finishesInRegisters || width % 64 != 0)
    return std::nullopt;
  Stage next(second);
  return next.obstacle.empty() ? std::optional(next) : std::nullopt;
}

/// Whether `user` reads, in a body over (token, column), that column of a row
/// that `slots` gives for that token.
static bool readsOwnRoute(Operation *user, Value slots) {
  auto read = dyn_cast<tensor::ExtractOp>(user);
  if (!read || !isLoopIndex(read.getIndices()[1], 1))
    return false;
  auto row = read.getIndices()[0].getDefiningOp<arith::IndexCastOp>();
  auto slot = row ? row.getIn().getDefiningOp<tensor::ExtractOp>() : nullptr;
  return slot && slot.getTensor() == slots &&
         isLoopIndex(slot.getIndices()[0], 0);
}

RowStageOp Stage::getSummable() const {
  RouteOp route = getOwnRoute(op);
  auto next = dyn_cast_or_null<RowStageOp>(getNextStage(op));
  if (!route || route.getByChoice() || !next || !finishesInRegisters ||
      width % chunkElements != 0 || getIndependentWidth(next) != width ||
      !canEmitColumnsTogether(next) ||
      !haveSameRows(next.getResult(0), route.getSlots()))
    return nullptr;
  bool isCombine = llvm::all_of(op->getUsers(), [&](Operation *user) {
    return next->isAncestor(user) && readsOwnRoute(user, route.getSlots());
  });
  return isCombine ? next : nullptr;
}

std::string Stage::describe() const {
  std::string text = llvm::formatv(
      "{0}*{1}->{2} {3} experts={4} depth={5} width={6} products={7}", lhs,
      weight, result, stringifyEnum(layout), experts, depth, width, products);
  if (!obstacle.empty())
    return text + " general";
  auto add = [&](bool holds, const Twine &word) {
    if (holds)
      text += (" " + word).str();
  };
  add(interleaved, "interleaved");
  add(copiesRows, "copied");
  add(!finishesInRegisters, "staged");
  add(getSummable(), "combined");
  if (std::optional<Stage> next = getChainable())
    add(true, "then (" + next->describe() + ")");
  return text;
}
