// Fuses products with what comes before and after them.

#include "DeadRows.h"
#include "Decompose.h"
#include "Expansions.h"
#include "Matchers.h"
#include "MatmulStages.h"
#include "moe/Transforms/Rewrite.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"

namespace moe {
#define GEN_PASS_DEF_FORMMATMULSTAGESPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

StageOperands::StageOperands(MatmulStageOp op)
    : lhs(op.getLhs()), secondLhs(op.getSecondLhs()), counts(op.getCounts()),
      sources(op.getSources()), weights(op.getWeights()), ins(op.getIns()),
      maps(op.getIndexingMapsArray()), layout(op.getLayout()), k(op.getK()),
      interleaved(op.getInterleaved()), zeroDeadRows(op.getZeroDeadRows()) {}

unsigned StageOperands::addInput(Value input, AffineMap map) {
  for (unsigned i = 0; i < ins.size(); ++i)
    if (ins[i] == input && maps[i] == map)
      return i;
  ins.push_back(input);
  maps.push_back(map);
  return ins.size() - 1;
}

MatmulStageOp StageOperands::build(
    OpBuilder &builder, Location loc, TypeRange resultTypes,
    function_ref<SmallVector<Value>(ValueRange, ValueRange)> epilogue) const {
  auto op = MatmulStageOp::create(
      builder, loc, resultTypes, lhs, secondLhs, weights, counts, sources, ins,
      layout, k, maps.empty() ? nullptr : builder.getAffineMapArrayAttr(maps),
      /*batch_invariant=*/false, interleaved, zeroDeadRows);
  OpBuilder::InsertionGuard guard(builder);
  Block *block = builder.createBlock(&op.getEpilogue());
  for (unsigned i = 0; i < op.countSums(); ++i)
    block->addArgument(builder.getF32Type(), loc);
  for (Value input : ins)
    block->addArgument(getElementTypeOrSelf(input), loc);
  ValueRange arguments = block->getArguments();
  YieldOp::create(builder, loc,
                  epilogue(arguments.take_front(op.countSums()),
                           arguments.drop_front(op.countSums())));
  return op;
}

MatmulStageOp StageOperands::copy(OpBuilder &builder, MatmulStageOp original,
                                  TypeRange resultTypes) const {
  return build(builder, original.getLoc(), resultTypes,
               [&](ValueRange sums, ValueRange ins) {
                 return inlineBody(
                     builder, *original.getBody(),
                     llvm::to_vector(llvm::concat<Value>(sums, ins)));
               });
}

AffineMap moe::getStageMap(MLIRContext *context, ArrayRef<unsigned> axes) {
  return AffineMap::getMultiDimMapWithTargets(MatmulStageOp::NumAxes, axes,
                                              context);
}

SmallVector<Value> moe::inlineBody(OpBuilder &builder, Block &block,
                                   ValueRange arguments) {
  IRMapping mapping;
  mapping.map(block.getArguments(), arguments);
  for (Operation &op : block.without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(op))
      mapping.map(index.getResult(),
                  PositionOp::create(builder, op.getLoc(), index.getDim()));
    else
      builder.clone(op, mapping);
  }
  return llvm::map_to_vector(block.back().getOperands(), [&](Value value) {
    return mapping.lookupOrDefault(value);
  });
}

/// Merges elementwise ops unless that would repeat a lookup or a whole op.
static bool isWorthMerging(OpOperand *use) {
  auto producer = use->get().getDefiningOp<linalg::GenericOp>();
  auto consumer = dyn_cast<linalg::GenericOp>(use->getOwner());
  if (!producer || !consumer ||
      !llvm::all_of(producer->getUsers(),
                    [&](Operation *user) { return user == consumer; }))
    return false;
  return hasPlainBody(producer) ||
         (consumer.getMatchingIndexingMap(use).isIdentity() &&
          producer.getIndexingMapsArray().back().isIdentity());
}

template <typename Op>
static LogicalResult expandToGenerics(Op op, PatternRewriter &rewriter) {
  rewriter.replaceOp(op, expand(rewriter, op));
  return success();
}

static void makeStages(RewritePatternSet &patterns) {
  populateProductPatterns(patterns);
  populateColumnSlicePatterns(patterns);
  populateOuterProductPatterns(patterns);
}

/// A gather that no stage took in is an elementwise op like a combine.
static void mergeElementwise(RewritePatternSet &patterns) {
  patterns.add(+[](GatherOp op, PatternRewriter &rewriter) {
    return isWeightOfEachRow(op) ? failure() : expandToGenerics(op, rewriter);
  });
  patterns.add(expandToGenerics<CombineOp>);
  linalg::populateElementwiseOpsFusionPatterns(patterns, isWorthMerging);
}

static void expandTheRest(RewritePatternSet &patterns) {
  patterns.add(expandToGenerics<GatherOp>);
  patterns.add(expandToGenerics<JoinOp>);
  patterns.add(expandToGenerics<RouteDotOp>);
  patterns.add(expandToGenerics<ZeroDeadRowsOp>);
}

namespace {
struct FormMatmulStagesPass
    : moe::impl::FormMatmulStagesPassBase<FormMatmulStagesPass> {
  LogicalResult apply(ArrayRef<void (*)(RewritePatternSet &)> steps) {
    for (auto *populate : steps) {
      RewritePatternSet patterns(&getContext());
      populate(patterns);
      if (failed(simplify(getOperation(), std::move(patterns))))
        return failure();
    }
    return success();
  }

  void runOnOperation() override {
    removeGradientMarks(getOperation());
    getOperation().walk(maskDeadRows);
    getOperation().walk(dropNeedlessZeros);
    getOperation().walk(guardLookups);
    if (failed(
            apply({makeStages, populateProductSumPatterns, mergeElementwise})))
      return signalPassFailure();
    fuseEpilogues(getOperation());
    if (failed(apply({populateStageResultPatterns, expandTheRest})))
      signalPassFailure();
  }
};
} // namespace
