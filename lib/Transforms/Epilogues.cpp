// Makes elementwise ops part of the epilogues of products.

#include "DeadRows.h"
#include "Matchers.h"
#include "MatmulStages.h"
#include "moe/Transforms/Lanes.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Views.h"

#include "mlir/Analysis/TopologicalSortUtils.h"

using namespace mlir;
using namespace moe;
using Output = MatmulStageOp::Output;

/// Whether the body's lookups and loops can run on a vector of columns.
static bool hasRowWiseBody(linalg::GenericOp op) {
  SetVector<Value> captured;
  getUsedValuesDefinedAbove(op.getRegion(), captured);
  WalkResult nested = op.walk([&](linalg::IndexOp index) {
    return WalkResult(success(index->getParentOp() == op));
  });
  return !nested.wasInterrupted() && canVectorize(op, 1) &&
         llvm::all_of(captured, [](Value value) {
           return isa<TensorType>(value.getType()) ||
                  matchPattern(value, m_Constant());
         });
}

static bool canBeEpilogue(linalg::GenericOp op) {
  auto isIndexable = [&](OpOperand &operand) {
    return isa<RankedTensorType>(operand.get().getType()) &&
           op.getMatchingIndexingMap(&operand).isProjectedPermutation(
               /*allowZeroInResults=*/true);
  };
  return op.getNumResults() == 1 && op.getNumLoops() == 2 &&
         op.isAllParallelLoops() && hasRowWiseBody(op) &&
         isStageFloat(op.getResult(0)) &&
         op.getIndexingMapsArray().back().isIdentity() &&
         llvm::all_of(op->getOpOperands(), isIndexable);
}

static AffineMap getElementMap(Operation *op) {
  return getStageMap(op->getContext(),
                     {MatmulStageOp::Row, MatmulStageOp::Column});
}

namespace {
/// An elementwise op, and the one or two stages that it is to become one with.
class Fusion {
public:
  Fusion(linalg::GenericOp op, ArrayRef<MatmulStageOp> stages)
      : op(op), stages(stages) {}

  /// Whether the members read each other only element for element.
  bool isPossible();
  /// With `keepsRoundings`, no element passes between members unrounded.
  void apply(bool keepsRoundings);

private:
  struct Read {
    Value tensor;
    AffineMap map;
  };
  /// What a member's body takes, but for sums. Null for what it ignores.
  SmallVector<Read> getReads(Operation *member);
  bool isInternal(Read read);
  bool isMember(Operation *other) {
    return other == op || llvm::is_contained(stages, other);
  }
  SmallVector<Operation *> getMembersInOrder();

  linalg::GenericOp op;
  SmallVector<MatmulStageOp> stages;
};
} // namespace

SmallVector<Fusion::Read> Fusion::getReads(Operation *member) {
  SmallVector<Read> reads;
  if (auto stage = dyn_cast<MatmulStageOp>(member)) {
    for (auto [input, map] :
         llvm::zip_equal(stage.getIns(), stage.getIndexingMapsArray()))
      reads.push_back({input, map});
    return reads;
  }
  for (OpOperand &operand : op->getOpOperands())
    reads.push_back(
        {op.payloadUsesValueFromOperand(&operand) ? operand.get() : nullptr,
         op.getMatchingIndexingMap(&operand).compose(getElementMap(op))});
  return reads;
}

bool Fusion::isInternal(Read read) {
  return read.tensor && isMember(read.tensor.getDefiningOp()) &&
         read.map == getElementMap(op) &&
         cast<ShapedType>(read.tensor.getType()).getDimSize(1) ==
             stages.front().getWidth();
}

SmallVector<Operation *> Fusion::getMembersInOrder() {
  SmallVector<Operation *> members(stages.begin(), stages.end());
  members.push_back(op);
  llvm::sort(members, std::mem_fn(&Operation::isBeforeInBlock));
  return members;
}

bool Fusion::isPossible() {
  auto type = cast<ShapedType>(op.getType(0));
  for (MatmulStageOp stage : stages)
    if (stage->getBlock() != op->getBlock() || stage.getZeroDeadRows() ||
        type.getDimSize(1) != stage.getWidth() ||
        type.getDimSize(0) != cast<ShapedType>(stage.getType(0)).getDimSize(0))
      return false;
  SmallVector<Operation *> members = getMembersInOrder();
  SetVector<Value> inputs;
  for (Operation *member : members) {
    getUsedValuesDefinedAbove(member->getRegions(), inputs);
    SmallVector<Read> reads = getReads(member);
    inputs.insert_range(member->getOperands().drop_back(reads.size()));
    for (Read read : reads)
      if (read.tensor && !isInternal(read))
        inputs.insert(read.tensor);
  }
  return llvm::none_of(members, [&](Operation *member) {
    return dependOn(inputs.getArrayRef(), member);
  });
}

void Fusion::apply(bool keepsRoundings) {
  // Kernels know interleaved weights by the even columns coming first.
  auto getOffset = [](MatmulStageOp stage) {
    return resolveView(stage.getWeights()[0]).value_or(StridedView()).offset;
  };
  if (getOffset(stages.back()) < getOffset(stages.front()))
    std::swap(stages.front(), stages.back());
  SmallVector<Operation *> members = getMembersInOrder();
  IRRewriter rewriter(members.back());
  StageOperands operands(stages.front());
  operands.weights.clear();
  operands.ins.clear();
  operands.maps.clear();
  for (MatmulStageOp stage : stages)
    llvm::append_range(operands.weights, stage.getWeights());
  SmallVector<Value> kept;
  for (Operation *member : members) {
    for (Read read : getReads(member))
      if (read.tensor && !isInternal(read))
        operands.addInput(read.tensor, read.map);
    for (Value result : member->getResults())
      if (!llvm::all_of(result.getUsers(),
                        [&](Operation *user) { return isMember(user); }))
        kept.push_back(result);
  }

  auto pass = [&](Value element) -> Value {
    if (!keepsRoundings || !isNarrow(element.getType()))
      return element;
    return RoundedOp::create(rewriter, op.getLoc(), element);
  };
  // Every input has its place by now, so `addInput` only finds it.
  auto epilogue = [&](ValueRange sums, ValueRange ins) {
    llvm::SmallDenseMap<Value, SmallVector<Value>> elements;
    for (Operation *member : members) {
      auto stage = dyn_cast<MatmulStageOp>(member);
      SmallVector<Value> arguments;
      if (stage)
        arguments = stage == stages.front() ? sums.take_front(stage.countSums())
                                            : sums.take_back(stage.countSums());
      for (Read read : getReads(member))
        arguments.push_back(
            !read.tensor       ? nullptr
            : isInternal(read) ? pass(elements[read.tensor].front())
                               : ins[operands.addInput(read.tensor, read.map)]);
      SmallVector<Value> yielded =
          inlineBody(rewriter, member->getRegion(0).front(), arguments);
      if (!stage)
        elements[op.getResult(0)] = yielded;
      else
        for (const Output &output : stage.getOutputs())
          elements[output.tensor] = llvm::to_vector(
              ArrayRef(yielded).slice(output.firstValue, output.countValues()));
    }
    SmallVector<Value> yielded;
    for (Value result : kept)
      yielded.append(elements[result]);
    return yielded;
  };
  MatmulStageOp fused = operands.build(rewriter, stages.front().getLoc(),
                                       ValueRange(kept).getTypes(), epilogue);
  rewriter.replaceAllUsesWith(kept, fused.getResults());
  for (Operation *member : llvm::reverse(members))
    rewriter.eraseOp(member);
  sortTopologically(fused->getBlock());
}

static bool canShareKernel(MatmulStageOp a, MatmulStageOp b) {
  return a.getWeights().size() + b.getWeights().size() <= 2 &&
         a.getLhs() == b.getLhs() && a.getCounts() == b.getCounts() &&
         a.getSources() == b.getSources() && a.getK() == b.getK() &&
         a.getLayout() == b.getLayout() &&
         a.getInterleaved() == b.getInterleaved() &&
         a.getWeightsType() == b.getWeightsType();
}

/// A row stage that reads the results anyway takes in elementwise ops for free.
static bool feedsRowStage(MatmulStageOp stage) {
  return llvm::any_of(stage->getUsers(), [](Operation *user) {
    auto generic = dyn_cast<linalg::GenericOp>(user);
    return isa<TopKOp>(user) || (generic && !generic.isAllParallelLoops());
  });
}

/// Prefers two stages that can share a kernel, and then the last to run, so
/// that the other inputs are ready when it does.
static SmallVector<Fusion> listProducers(linalg::GenericOp op) {
  SmallVector<MatmulStageOp> stages;
  for (Value input : op.getInputs())
    if (auto stage = input.getDefiningOp<MatmulStageOp>();
        stage && stage->getBlock() == op->getBlock() && !feedsRowStage(stage) &&
        !llvm::is_contained(stages, stage))
      stages.push_back(stage);
  llvm::sort(stages, std::mem_fn(&Operation::isBeforeInBlock));
  SmallVector<Fusion> choices;
  for (auto [i, a] : llvm::enumerate(stages))
    for (MatmulStageOp b : llvm::drop_begin(stages, i + 1))
      if (canShareKernel(a, b))
        choices.push_back({op, {a, b}});
  for (MatmulStageOp stage : llvm::reverse(stages))
    choices.push_back({op, stage});
  return choices;
}

/// An op that computes one of an epilogue's inputs, or that reads one too, is
/// done while those elements are in registers.
static SmallVector<Fusion> listNeighbours(linalg::GenericOp op) {
  if (!hasPlainBody(op))
    return {};
  SmallVector<Value> shared{op.getResult(0)};
  for (OpOperand *input : op.getDpsInputOperands())
    if (op.getMatchingIndexingMap(input).isIdentity())
      shared.push_back(input->get());
  SmallVector<Fusion> choices;
  for (auto stage : op->getBlock()->getOps<MatmulStageOp>()) {
    bool shares = llvm::any_of(
        llvm::zip_equal(stage.getIns(), stage.getIndexingMapsArray()),
        [&](auto read) {
          return llvm::is_contained(shared, std::get<0>(read)) &&
                 std::get<1>(read) == getElementMap(op);
        });
    if (shares && !(stage.getCounts() &&
                    showsDeadRows(op.getResult(0), stage.getCounts())))
      choices.push_back({op, stage});
  }
  return choices;
}

/// Goes in the order of the program, so that an op finds all its inputs fused.
static bool sweep(Operation *root, bool withNeighbours) {
  SmallVector<linalg::GenericOp> ops;
  root->walk([&](linalg::GenericOp op) { ops.push_back(op); });
  bool changed = false;
  for (linalg::GenericOp op : ops) {
    if (!canBeEpilogue(op) || op->use_empty())
      continue;
    SmallVector<Fusion> choices = listProducers(op);
    if (withNeighbours)
      choices.append(listNeighbours(op));
    auto *chosen = llvm::find_if(choices, std::mem_fn(&Fusion::isPossible));
    if (chosen == choices.end())
      continue;
    // Which ops are neighbours depends on what a backward pass recomputes, and
    // that must change no bit.
    chosen->apply(/*keepsRoundings=*/withNeighbours);
    changed = true;
  }
  return changed;
}

void moe::fuseEpilogues(Operation *root) {
  sweep(root, /*withNeighbours=*/false);
  while (sweep(root, /*withNeighbours=*/true))
    ;
}
