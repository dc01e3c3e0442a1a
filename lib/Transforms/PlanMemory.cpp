// Gives each stage's results a buffer, reusing those that are no longer read.

#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

namespace moe {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// The last op of the function's body during which `value` is read or written.
static Operation *findLastReader(Value value) {
  Operation *last = value.getDefiningOp();
  Block *body = &last->getParentOfType<func::FuncOp>().front();
  last = body->findAncestorOpInBlock(*last);
  for (Operation *user : value.getUsers()) {
    Operation *reader = isViewOp(user) ? findLastReader(user->getResult(0))
                                       : body->findAncestorOpInBlock(*user);
    SmallVector<Operation *> steps = getScheduleOps(reader);
    steps.push_back(reader);
    for (Operation *step : steps)
      if (last->isBeforeInBlock(step))
        last = step;
  }
  return last;
}

static bool isReadBy(Value value, Operation *stage) {
  return llvm::any_of(value.getUsers(), [&](Operation *user) {
    return isViewOp(user) ? isReadBy(user->getResult(0), stage)
                          : stage->isAncestor(user);
  });
}

/// The last stage that may still touch `value`. A stage may share a launch with
/// the next if it feeds it, and a launch may consult all of its routing.
static Operation *findLastLaunch(Value value) {
  Operation *last = findLastReader(value);
  if (auto route = value.getDefiningOp<RouteOp>())
    for (Value result : route.getResults())
      if (Operation *reader = findLastReader(result);
          last->isBeforeInBlock(reader))
        last = reader;
  Operation *next = getNextStage(last);
  bool feedsNext = next && llvm::any_of(last->getResults(), [&](Value result) {
                     return isReadBy(result, next);
                   });
  return feedsNext ? next : last;
}

namespace {
class Planner {
public:
  explicit Planner(func::FuncOp function)
      : results(function.front().back().getOperands()) {}

  int64_t place(Value value) {
    if (auto *result = llvm::find(results, value); result != results.end())
      return result - results.begin();

    Extent rows = *getRows(value);
    Buffer need{rows.argument,
                double(rows.times) * double(getRowBytes(cast<RankedTensorType>(
                                         value.getType()))),
                findLastLaunch(value)};
    Buffer *best = nullptr;
    for (Buffer &buffer : buffers)
      if (buffer.argument == need.argument &&
          buffer.lastReader->isBeforeInBlock(value.getDefiningOp()) &&
          (!best || fitsBetter(buffer.size, best->size, need.size)))
        best = &buffer;
    if (!best)
      best = &buffers.emplace_back(need);
    best->size = std::max(best->size, need.size);
    best->lastReader = need.lastReader;
    return int64_t(results.size()) + (best - buffers.data());
  }

private:
  struct Buffer {
    int64_t argument; ///< What the size is proportional to.
    double size;
    Operation *lastReader;
  };

  /// The smallest buffer that is large enough, or else the largest.
  static bool fitsBetter(double size, double best, double need) {
    return size >= need ? best < need || size < best : size > best;
  }

  SmallVector<Value> results;
  SmallVector<Buffer> buffers;
};

struct PlanMemoryPass : moe::impl::PlanMemoryPassBase<PlanMemoryPass> {
  LogicalResult plan(func::FuncOp function) {
    if (!function.getBody().hasOneBlock())
      return function.emitOpError("cannot be planned with several blocks");
    Planner planner(function);
    for (Operation &op : function.front()) {
      if (!isStage(&op))
        continue;
      SmallVector<int64_t> buffers;
      for (Value result : op.getResults()) {
        if (!resolveView(result) ||
            !getElementTypeOrSelf(result).isIntOrFloat())
          return op.emitOpError("has a result whose size is unknown: ")
                 << result.getType();
        buffers.push_back(planner.place(result));
      }
      op.setAttr(buffersAttrName, Builder(&op).getDenseI64ArrayAttr(buffers));
    }
    return success();
  }

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal() && failed(plan(function)))
        return signalPassFailure();
  }
};
} // namespace
