// Spreads the loops of a row stage's ops over a team's threads and lanes.

#include "RowStage.h"
#include "Bodies.h"
#include "TopK.h"
#include "moe/Transforms/Lanes.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Reductions.h"

using namespace mlir;
using namespace moe;

namespace {
class GenericEmitter {
public:
  GenericEmitter(Kernel &kernel, linalg::GenericOp op, const Team &team)
      : kernel(kernel), kb(kernel.kb), op(op), team(team),
        resultMap(op.getIndexingMapsArray().back()),
        sizes(op.getStaticLoopRanges()) {
    op.getReductionDims(reductions);
    for (auto [axis, expr] : llvm::enumerate(resultMap.getResults()))
      if (auto loop = dyn_cast<AffineDimExpr>(expr); loop && axis > 0)
        columns.push_back(loop.getPosition());
    position.indices.resize(op.getNumLoops());
  }

  void emit(Val row) {
    if (resultMap.getNumResults() > 0 &&
        isa<AffineDimExpr>(resultMap.getResult(0)))
      position.indices[resultMap.getDimPosition(0)] = row;
    if (Operation *combiner = findSharedReduction())
      nest(columns, {}, [&](const Vals &) { return reduceTogether(combiner); });
    else if (columns.empty())
      kb.when(equal(team.thread, 0), [&] { computeElements(); });
    else
      nest(ArrayRef(columns).drop_back(), {},
           [&](const Vals &) { return spreadLastColumn(); });
  }

  void emitColumns(Val row, Val column, int lanes) {
    position.indices[resultMap.getDimPosition(0)] = row;
    moveTo(columns.back(), column, lanes);
    computeElements();
  }

private:
  /// The op that folds the last reduction, if the team should share that loop.
  Operation *findSharedReduction() {
    if (reductions.empty() || op.getNumResults() != 1 ||
        ShapedType::isDynamic(sizes[reductions.back()]))
      return nullptr;
    return columns.empty() || prefersReductionLanes() ? getCombiner(op, 0)
                                                      : nullptr;
  }

  /// Whether the last reduction spreads better than the last column would.
  bool prefersReductionLanes() {
    unsigned loop = reductions.back(), column = columns.back();
    SmallVector<AffineMap> maps = op.getIndexingMapsArray();
    llvm::erase_if(maps, [&](AffineMap map) {
      return map.getNumResults() < 2 ||
             !map.getResults().back().isFunctionOfDim(loop);
    });
    if (maps.empty() || sizes[loop] < team.threads)
      return false;
    // Lanes along the column would have to gather from such an input.
    auto isStrided = [&](AffineMap map) { return map.isFunctionOfDim(column); };
    return sizes[column] <= sizes[loop] || llvm::any_of(maps, isStrided) ||
           !canVectorize(op, column);
  }

  Val getBound(unsigned loop) {
    if (ShapedType::isStatic(sizes[loop]))
      return sizes[loop];
    Value operand;
    unsigned axis;
    (void)op.mapIterationSpaceDimToOperandDim(loop, operand, axis);
    return kernel.getRows(operand);
  }

  /// Runs `loops` in order, on each thread.
  Vals nest(ArrayRef<unsigned> loops, const Vals &carried,
            function_ref<Vals(const Vals &)> body) {
    if (loops.empty())
      return body(carried);
    return kb.loop(getBound(loops.front()), carried,
                   [&](Val index, const Vals &values) {
                     position.indices[loops.front()] = index;
                     return nest(loops.drop_front(), values, body);
                   });
  }

  void moveTo(unsigned loop, Val first, int lanes) {
    position.indices[loop] = first;
    position.laneLoop = loop;
    position.lanes = lanes;
  }

  Val load(OpOperand &operand) {
    if (op.isScalar(&operand) || !op.payloadUsesValueFromOperand(&operand))
      return kb.constant(getElementTypeOrSelf(operand.get()), 0);
    return position.load(kernel.getTensor(operand.get()),
                         op.getMatchingIndexingMap(&operand));
  }

  Vals accumulate(ArrayRef<unsigned> loops, const Vals &initial) {
    return nest(loops, initial, [&](const Vals &totals) {
      Vals arguments;
      for (OpOperand *input : op.getDpsInputOperands())
        arguments.push_back(load(*input));
      arguments.append(totals);
      return emitBody(kernel, *op.getBody(), arguments, position);
    });
  }

  void store(ArrayRef<Val> values) {
    for (auto [result, value] : llvm::zip_equal(op.getResults(), values))
      kernel.getTensor(result).store(position.apply(resultMap), value);
  }

  void computeElements() {
    Vals initial;
    for (OpOperand &init : op.getDpsInitsMutable())
      initial.push_back(kb.splat(load(init), position.lanes));
    store(accumulate(reductions, initial));
  }

  Vals spreadLastColumn() {
    unsigned loop = columns.back();
    Chunks(team, sizes[loop], canVectorize(op, loop))
        .forEach(kb, [&](Val first, int lanes, const Vals &) {
          moveTo(loop, first, lanes);
          computeElements();
          return Vals();
        });
    return {};
  }

  Vals reduceTogether(Operation *combiner) {
    auto combine = [&](Val a, Val b) {
      return emitElementwise(kb, combiner, {a, b}).front();
    };
    unsigned loop = reductions.back();
    Chunks chunks(team, sizes[loop], canVectorize(op, loop));
    Val own = chunks.reduce(
        kb, kb.constant(*arith::getNeutralElement(combiner)), combine,
        [&](Val first, int lanes, const Vals &partial) {
          moveTo(loop, first, lanes);
          return accumulate(ArrayRef(reductions).drop_back(), partial);
        });
    Val total = isa<arith::MaximumFOp, arith::MaxSIOp>(combiner)
                    ? team.maximum(own)
                    : team.reduceFirst(chunks.countThreads(), own, combine);
    kb.when(equal(team.thread, 0),
            [&] { store(combine(load(*op.getDpsInitOperand(0)), total)); });
    return {};
  }

  Kernel &kernel;
  KernelBuilder &kb;
  linalg::GenericOp op;
  const Team &team;
  AffineMap resultMap;
  SmallVector<int64_t> sizes;
  SmallVector<unsigned> columns, reductions;
  Position position;
};
} // namespace

static auto getRowOps(RowStageOp op) {
  return llvm::make_filter_range(*op.getBody(), [](Operation &inner) {
    return isa<linalg::GenericOp, TopKOp>(inner);
  });
}

/// Calls `place` with the offset of each value that stays in the stage, and
/// returns their total size.
static int64_t layOutTemporaries(RowStageOp op,
                                 function_ref<void(Value, int64_t)> place) {
  int64_t bytes = 0;
  for (Operation &inner : getRowOps(op))
    for (Value value : inner.getResults())
      if (!llvm::is_contained(op.getBody()->back().getOperands(), value)) {
        place(value, bytes);
        bytes += int64_t(
            llvm::alignTo(getRowBytes(cast<RankedTensorType>(value.getType())),
                          MOE_ABI_DEVICE_ALIGNMENT));
      }
  return bytes;
}

int64_t moe::getTemporaryBytes(RowStageOp op) {
  return layOutTemporaries(op, [](Value, int64_t) {});
}

std::optional<int64_t> moe::getIndependentWidth(RowStageOp op) {
  auto ops = getRowOps(op);
  auto generic = dyn_cast<linalg::GenericOp>(*ops.begin());
  if (!llvm::hasSingleElement(ops) || !generic || generic.getNumLoops() != 2 ||
      !generic.isAllParallelLoops() || getTemporaryBytes(op) != 0)
    return std::nullopt;
  return cast<ShapedType>(op.getType(0)).getDimSize(1);
}

int64_t moe::estimateRowWork(RowStageOp op) {
  int64_t work = 0;
  for (Operation &inner : getRowOps(op))
    for (Type type :
         llvm::concat<Type>(inner.getOperandTypes(), inner.getResultTypes()))
      if (auto tensor = dyn_cast<RankedTensorType>(type))
        work += getRowBytes(tensor) / sizeOf(tensor.getElementType());
  // Such a loop runs over a part of the tokens.
  constexpr int64_t likelyTrips = 32;
  bool hasOpenLoop = op.walk([](scf::ForOp loop) {
                         return loop.getStaticTripCount()
                                    ? WalkResult::advance()
                                    : WalkResult::interrupt();
                       }).wasInterrupted();
  return hasOpenLoop ? work * likelyTrips : work;
}

static void bindResults(Kernel &kernel, RowStageOp op) {
  for (auto [value, result] :
       llvm::zip_equal(op.getBody()->back().getOperands(), op.getResults()))
    kernel.bindToResult(value, result);
}

bool moe::canEmitColumnsTogether(RowStageOp op) {
  auto generic = cast<linalg::GenericOp>(*getRowOps(op).begin());
  return generic.getIndexingMapsArray().back().isIdentity() &&
         canVectorize(generic, 1);
}

void moe::emitColumns(Kernel &kernel, RowStageOp op, Val row, Val column,
                      int lanes) {
  bindResults(kernel, op);
  GenericEmitter(kernel, cast<linalg::GenericOp>(*getRowOps(op).begin()),
                 Team())
      .emitColumns(row, column, lanes);
}

void moe::emitRow(Kernel &kernel, RowStageOp op, const Team &team, Val row,
                  Ptr temporaries) {
  layOutTemporaries(op, [&](Value value, int64_t offset) {
    kernel.bindToRow(
        value, temporaries.plusBytes(offset).as(getElementTypeOrSelf(value)));
  });
  bindResults(kernel, op);
  llvm::interleave(
      getRowOps(op),
      [&](Operation &inner) {
        if (auto generic = dyn_cast<linalg::GenericOp>(inner))
          GenericEmitter(kernel, generic, team).emit(row);
        else
          emitTopK(kernel, cast<TopKOp>(inner), team, row);
      },
      [&] { team.synchronize(); });
}
