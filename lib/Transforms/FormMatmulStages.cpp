// Fuses products with what comes before and after them.

#include "Expansions.h"
#include "MatmulStages.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Rewrite.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Transforms/CSE.h"

namespace moe {
#define GEN_PASS_DEF_FORMMATMULSTAGESPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

StageOperands::StageOperands(MatmulStageOp op)
    : lhs(op.getLhs()), counts(op.getCounts()), sources(op.getSources()),
      weights(op.getWeights()), ins(op.getIns()),
      maps(op.getIndexingMapsArray()), layout(op.getLayout()), k(op.getK()) {}

unsigned StageOperands::addInput(Value input, AffineMap map) {
  for (unsigned i = 0; i < ins.size(); ++i)
    if (ins[i] == input && maps[i] == map)
      return i;
  ins.push_back(input);
  maps.push_back(map);
  return ins.size() - 1;
}

MatmulStageOp StageOperands::build(
    OpBuilder &builder, Location loc, Type resultType,
    function_ref<Value(ValueRange, ValueRange)> epilogue) const {
  auto op = MatmulStageOp::create(
      builder, loc, resultType, lhs, nullptr, weights, counts, sources, ins,
      layout, k, maps.empty() ? nullptr : builder.getAffineMapArrayAttr(maps));
  OpBuilder::InsertionGuard guard(builder);
  Block *block = builder.createBlock(&op.getEpilogue());
  for (size_t i = 0; i < weights.size(); ++i)
    block->addArgument(builder.getF32Type(), loc);
  for (Value input : ins)
    block->addArgument(getElementTypeOrSelf(input), loc);
  ValueRange arguments = block->getArguments();
  YieldOp::create(builder, loc,
                  epilogue(arguments.take_front(weights.size()),
                           arguments.drop_front(weights.size())));
  return op;
}

AffineMap moe::getStageMap(MLIRContext *context, ArrayRef<unsigned> axes) {
  return AffineMap::getMultiDimMapWithTargets(MatmulStageOp::NumAxes, axes,
                                              context);
}

Value moe::inlineBody(OpBuilder &builder, Block &block, ValueRange arguments) {
  IRMapping mapping;
  mapping.map(block.getArguments(), arguments);
  for (Operation &op : block.without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(op))
      mapping.map(index.getResult(),
                  PositionOp::create(builder, op.getLoc(), index.getDim()));
    else
      builder.clone(op, mapping);
  }
  return mapping.lookupOrDefault(block.back().getOperand(0));
}

bool moe::hasPlainBody(linalg::GenericOp op) {
  auto isLocal = [&](Value value) {
    return value.getParentBlock() == op.getBody() ||
           matchPattern(value, m_Constant());
  };
  return llvm::all_of(*op.getBody(), [&](Operation &inner) {
    return (isa<arith::ArithDialect, math::MathDialect>(inner.getDialect()) ||
            isa<linalg::YieldOp>(inner)) &&
           llvm::all_of(inner.getOperands(), isLocal);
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

namespace {
struct FormMatmulStagesPass
    : moe::impl::FormMatmulStagesPassBase<FormMatmulStagesPass> {
  LogicalResult apply(function_ref<void(RewritePatternSet &)> populate) {
    RewritePatternSet patterns(&getContext());
    populate(patterns);
    populateResolveDimPatterns(patterns);
    if (failed(rewriteFully(getOperation(), std::move(patterns))))
      return failure();
    IRRewriter rewriter(&getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, getOperation());
    return success();
  }

  void runOnOperation() override {
    getOperation().walk([](DetachOp op) {
      op.replaceAllUsesWith(op.getInput());
      op.erase();
    });
    getOperation().walk(maskDeadRows);
    auto makeStages = [](RewritePatternSet &patterns) {
      populateProductPatterns(patterns);
      populateColumnSlicePatterns(patterns);
    };
    // A gather that no stage took in is an elementwise op like a combine.
    auto mergeElementwise = [](RewritePatternSet &patterns) {
      patterns.add(+[](GatherOp op, PatternRewriter &rewriter) {
        rewriter.replaceOp(op, expand(rewriter, op));
        return success();
      });
      patterns.add(+[](CombineOp op, PatternRewriter &rewriter) {
        rewriter.replaceOp(op, expand(rewriter, op));
        return success();
      });
      linalg::populateElementwiseOpsFusionPatterns(patterns, isWorthMerging);
    };
    if (failed(apply(makeStages)) || failed(apply(mergeElementwise)) ||
        failed(apply(populateEpiloguePatterns)))
      signalPassFailure();
  }
};
} // namespace
