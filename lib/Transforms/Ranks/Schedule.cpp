// Orders a fused function so that its exchanges overlap its stages. Whatever an
// exchange needs runs first, and whatever else can run fills the wait for it.

#include "../Decompose.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Layouts.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include <set>

namespace moe {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

namespace {
/// A chunk and a group, or else all of an op.
using Part = std::optional<std::pair<int64_t, int64_t>>;
using Ops = SetVector<Operation *>;
} // namespace

/// The stages whose results `op` reads, perhaps through views.
static Ops getProducers(Operation *op) {
  Ops producers;
  for (Value input : getInputs(op))
    if (Operation *root = getViewRoot(input).getDefiningOp();
        root && isStage(root) && isa<TensorType>(input.getType()))
      producers.insert(root);
  return producers;
}

/// Whether each row that `op` computes reads `producer` only at that row or at
/// its token.
static bool readsByRow(MatmulStageOp op, Operation *producer) {
  auto isProduced = [&](Value value) {
    return getViewRoot(value).getDefiningOp() == producer;
  };
  SetVector<Value> others(llvm::from_range, op.getWeights());
  getUsedValuesDefinedAbove(op.getEpilogue(), others);
  for (auto [input, map] : llvm::zip(op.getIns(), op.getIndexingMapsArray()))
    if (map.getNumResults() == 0 || !isa<AffineDimExpr>(map.getResult(0)) ||
        !llvm::is_contained({MatmulStageOp::Row, MatmulStageOp::Token},
                            map.getDimPosition(0)))
      others.insert(input);
  return llvm::none_of(others, isProduced);
}

/// Whether `op` multiplies rows that were routed from what `exchange` brought.
static bool multipliesReceived(MatmulStageOp op, AllToAllOp exchange) {
  auto route =
      op.getCounts() ? op.getCounts().getDefiningOp<RouteOp>() : nullptr;
  return route && !route.getByChoice() &&
         haveSameRows(route.getIds(), exchange.getResultRows()) &&
         (Cuts(exchange).groups == 1 ||
          int64_t(route.getExperts()) == exchange.getExpertsPerRank());
}

/// If all that `op` gives goes back with one layout of tokens: an exchange that
/// brought them. Such a stage can skip the dead tokens.
static AllToAllOp findAnswered(RowStageOp op) {
  for (auto exchange : op->getBlock()->getOps<AllToAllOp>()) {
    auto answers = [&](Operation *user) {
      auto back = dyn_cast<AllToAllOp>(user);
      return back && back.getBack() && back.sharesLayoutWith(exchange) &&
             back.getRows().getDefiningOp() == op;
    };
    if (exchange.getTokens() && !exchange.getBack() &&
        llvm::all_of(op->getUsers(), answers) &&
        dependOn(op->getResults(), exchange))
      return exchange;
  }
  return nullptr;
}

namespace {
class Scheduler {
public:
  explicit Scheduler(func::FuncOp function)
      : body(function.front()), builder(body.getTerminator()),
        streams(getPipeline(function).getStreams()) {
    for (Operation &op : body.without_terminator())
      order.push_back(&op);
  }

  void run() {
    SmallVector<SmallVector<AllToAllOp>> batches = findBatches();
    chooseCutOps(batches);
    for (ArrayRef<AllToAllOp> batch : batches)
      startBatch(batch);
    for (Operation *op : order)
      if (isStage(op))
        finish(op);
      else
        place(op);
  }

private:
  SmallVector<SmallVector<AllToAllOp>> findBatches() const;
  void chooseCutOps(ArrayRef<SmallVector<AllToAllOp>> batches);
  void startBatch(ArrayRef<AllToAllOp> batch);
  void startBack(AllToAllOp exchange);
  void start(AllToAllOp exchange, Part part);
  void shareCounts(AllToAllOp exchange);
  void finish(Operation *op);
  void finish(Operation *op, Part part);
  void finishInputs(Operation *op, Part part);
  void fillWait();
  void place(Operation *op);

  /// The parts of `op`, in the order in which its rows arrive.
  SmallVector<Part> getParts(Operation *op) const {
    AllToAllOp exchange = cutBy.lookup(op);
    if (!exchange)
      return {std::nullopt};
    SmallVector<Part> parts;
    Cuts cuts(exchange);
    for (int64_t chunk = 0; chunk < cuts.chunks; ++chunk)
      for (int64_t group = 0; group < cuts.groups; ++group)
        parts.push_back({{chunk, group}});
    return parts;
  }

  bool isFinished(Operation *op) const {
    return llvm::all_of(getParts(op),
                        [&](Part part) { return finished.count({op, part}); });
  }

  template <typename Op, typename... Args>
  void emit(Operation *subject, Part part, Args... arguments) {
    IntegerAttr chunk, group;
    if (part) {
      chunk = builder.getI64IntegerAttr(part->first);
      group = builder.getI64IntegerAttr(part->second);
    }
    Op::create(builder, subject->getLoc(), subject->getResult(0), arguments...,
               chunk, group);
  }

  Block &body;
  OpBuilder builder;
  int64_t streams;
  SmallVector<Operation *> order; ///< As the function had it.
  /// The ops that run a part at a time, and an exchange that has those parts.
  DenseMap<Operation *, AllToAllOp> cutBy;
  /// For an exchange that goes back: the products that read what came.
  DenseMap<Operation *, SmallVector<Operation *>> firstProducts;
  DenseSet<Operation *> placed;
  std::set<std::pair<Operation *, Part>> finished;
  SmallVector<AllToAllOp> shared;
};
} // namespace

/// Neighbouring exchanges that go the same way and can be in flight together.
SmallVector<SmallVector<AllToAllOp>> Scheduler::findBatches() const {
  SmallVector<SmallVector<AllToAllOp>> batches;
  for (auto exchange : body.getOps<AllToAllOp>()) {
    auto joins = [&](AllToAllOp other) {
      return other.sharesLayoutWith(exchange) &&
             other.getBack() == exchange.getBack() &&
             !dependOn(exchange->getOperands(), other);
    };
    if (batches.empty() || !llvm::all_of(batches.back(), joins))
      batches.emplace_back();
    batches.back().push_back(exchange);
  }
  return batches;
}

void Scheduler::chooseCutOps(ArrayRef<SmallVector<AllToAllOp>> batches) {
  for (auto stage : body.getOps<RowStageOp>())
    if (AllToAllOp exchange = findAnswered(stage))
      cutBy[stage] = exchange;

  // Ids and routing weights are small, and go whole.
  for (ArrayRef<AllToAllOp> batch : batches) {
    auto getWidth = [](AllToAllOp op) {
      RankedTensorType type = op.getRows().getType();
      return type.getElementType().isInteger() ? 0 : type.getDimSize(1);
    };
    int64_t widest = *llvm::max_element(llvm::map_to_vector(batch, getWidth));
    for (AllToAllOp exchange : batch)
      if (Cuts cuts(exchange);
          cuts.chunks * cuts.groups > 1 && widest > 0 &&
          getWidth(exchange) == widest &&
          (!exchange.getBack() ||
           cutBy.contains(exchange.getRows().getDefiningOp())))
        cutBy[exchange] = exchange;
  }

  for (auto matmul : body.getOps<MatmulStageOp>())
    for (Operation *producer : getProducers(matmul))
      if (AllToAllOp exchange = cutBy.lookup(producer);
          exchange && !exchange.getBack() &&
          multipliesReceived(matmul, exchange))
        cutBy[matmul] = exchange;

  for (auto back : body.getOps<AllToAllOp>())
    for (auto matmul : body.getOps<MatmulStageOp>())
      if (AllToAllOp source = cutBy.lookup(matmul);
          source && source.sharesLayoutWith(back) &&
          getProducers(matmul).contains(source) &&
          dependOn(back.getRows(), matmul))
        firstProducts[back].push_back(matmul);
}

void Scheduler::place(Operation *op) {
  if (!op || !placed.insert(op).second)
    return;
  for (Value input : getInputs(op))
    place(input.getDefiningOp());
  op->moveBefore(body.getTerminator());
}

void Scheduler::shareCounts(AllToAllOp exchange) {
  bool isKnown = llvm::any_of(shared, [&](AllToAllOp other) {
    return other.sharesLayoutWith(exchange);
  });
  if (!exchange.getCounts() ||
      (isKnown && exchange.getResultCounts().use_empty()))
    return;
  ShareCountsOp::create(builder, exchange.getLoc(), exchange.getResultRows());
  shared.push_back(exchange);
}

void Scheduler::start(AllToAllOp exchange, Part part) {
  finishInputs(exchange, part);
  if (!placed.contains(exchange)) {
    place(exchange);
    shareCounts(exchange);
  }
  int64_t stream = exchange.getBack() ? streams - 1 : 0;
  emit<StartOp>(exchange, part, builder.getI64IntegerAttr(stream));
}

/// A token arrives with the group of its first expert, and is complete when no
/// later group is left. So the first products take the groups in order, and
/// what follows them takes the groups in reverse.
void Scheduler::startBack(AllToAllOp exchange) {
  Cuts cuts(exchange);
  for (int64_t chunk = 0; chunk < cuts.chunks; ++chunk) {
    for (int64_t group = 0; group < cuts.groups; ++group)
      for (Operation *product : firstProducts.lookup(exchange))
        finish(product, {{chunk, group}});
    for (int64_t group = cuts.groups; group-- > 0;)
      start(exchange, {{chunk, group}});
  }
}

void Scheduler::startBatch(ArrayRef<AllToAllOp> batch) {
  auto isCut = [&](AllToAllOp exchange) { return cutBy.contains(exchange); };
  auto whole = llvm::filter_to_vector(batch, std::not_fn(isCut));
  auto cut = llvm::filter_to_vector(batch, isCut);
  if (AllToAllOp(batch.front()).getBack()) {
    for (AllToAllOp exchange : cut)
      startBack(exchange);
    for (AllToAllOp exchange : whole)
      start(exchange, std::nullopt);
    return;
  }
  // All is packed before the host waits for the counts.
  for (AllToAllOp exchange : batch)
    finishInputs(exchange, std::nullopt);
  // The routing of received rows can then begin before they are all there.
  llvm::sort(whole, [](AllToAllOp a, AllToAllOp b) {
    int64_t first = getRowBytes(a.getRows().getType());
    int64_t second = getRowBytes(b.getRows().getType());
    return first != second ? first < second : a->isBeforeInBlock(b);
  });
  for (AllToAllOp exchange : whole)
    start(exchange, std::nullopt);
  if (!cut.empty())
    for (Part part : getParts(cut.front()))
      for (AllToAllOp exchange : cut)
        start(exchange, part);
}

/// Finishes what one part of `op` reads.
void Scheduler::finishInputs(Operation *op, Part part) {
  AllToAllOp own = cutBy.lookup(op);
  auto matmul = dyn_cast<MatmulStageOp>(op);
  auto isCutAlike = [&](Operation *producer) {
    AllToAllOp theirs = cutBy.lookup(producer);
    // Rows on their source are not in the order of the parts.
    bool isOnSource = (own == op && !own.getBack()) ||
                      (theirs == producer && theirs.getBack());
    return part && theirs && theirs.sharesLayoutWith(own) && !isOnSource &&
           (!matmul || readsByRow(matmul, producer));
  };
  Ops producers = getProducers(op);
  // In the function's order, which keeps together what can share a launch.
  for (Operation *producer : order)
    if (producers.contains(producer) && !isCutAlike(producer))
      finish(producer);
  for (Operation *producer : llvm::make_filter_range(producers, isCutAlike)) {
    auto [chunk, group] = *part;
    bool givesRoutes = isa<MatmulStageOp>(producer);
    int64_t first = matmul && !givesRoutes ? 0 : group;
    int64_t last = !matmul && givesRoutes ? Cuts(own).groups - 1 : group;
    for (int64_t each = first; each <= last; ++each)
      finish(producer, {{chunk, each}});
  }
}

void Scheduler::finish(Operation *op) {
  for (Part part : getParts(op))
    finish(op, part);
}

void Scheduler::finish(Operation *op, Part part) {
  if (finished.count({op, part}))
    return;
  if (isa<AllToAllOp>(op)) {
    fillWait();
    emit<WaitOp>(op, part);
  } else {
    finishInputs(op, part);
    // It may have filled a wait for something that was finished anyway.
    if (finished.count({op, part}))
      return;
    place(op);
    if (part)
      emit<RunOp>(op, part, cutBy[op].getResultRows());
  }
  finished.insert({op, part});
}

void Scheduler::fillWait() {
  for (Operation *op : order)
    if (isStage(op) && !isCollective(op) && !cutBy.contains(op) &&
        !placed.contains(op) &&
        llvm::all_of(getProducers(op),
                     [&](Operation *producer) { return isFinished(producer); }))
      finish(op);
}

LogicalResult moe::adjustPipeline(func::FuncOp function, int64_t chunks,
                                  int64_t groups, int64_t streams) {
  if (!chunks && !groups && !streams)
    return success();
  PipelineAttr old = getPipeline(function);
  auto pipeline = PipelineAttr::getChecked(
      [&] {
        return emitError(function.getLoc(),
                         "the function cannot be pipelined: ");
      },
      function.getContext(), chunks ? chunks : old.getChunks(),
      groups ? groups : old.getGroups(), streams ? streams : old.getStreams());
  if (pipeline)
    function->setAttr(MoEDialect::pipelineAttrName, pipeline);
  return success(bool(pipeline));
}

namespace {
struct SchedulePass : moe::impl::SchedulePassBase<SchedulePass> {
  using SchedulePassBase::SchedulePassBase;

  LogicalResult schedule(func::FuncOp function) {
    if (failed(adjustPipeline(function, chunks, groups, streams)))
      return failure();
    if (function.getOps<AllToAllOp>().empty())
      return success();
    auto isFused = [](Operation &op) {
      return isStage(&op) || isViewOp(&op) || isa<func::ReturnOp>(op) ||
             getProducers(&op).empty();
    };
    if (!function.getBody().hasOneBlock() ||
        !llvm::all_of(function.front(), isFused))
      return function.emitOpError("needs --moe-fuse first");
    // Buffers that were planned for another order might now be live at once.
    for (Operation &op : function.front())
      op.removeAttr(buffersAttrName);
    Scheduler(function).run();
    return success();
  }

  void runOnOperation() override {
    removeSchedule(getOperation());
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(schedule(function)))
        return signalPassFailure();
  }
};
} // namespace
