// The rules of the `moe` ops that decomposition leaves.

#include "Rules.h"

using namespace mlir;
using namespace moe;

static LogicalResult differentiate(GenericBuilder &b, GatherOp op,
                                   Adjoints &adjoints) {
  auto route = op.getSources().getDefiningOp<RouteOp>();
  if (!route || route.getSlots().getType().getDimSize(1) != int64_t(op.getK()))
    return op.emitOpError("has no rule of differentiation unless its sources "
                          "come from a moe.route of ")
           << op.getK() << " choices";
  Value d = adjoints.get(b, op), slots = route.getSlots();
  adjoints.add(op.getX(),
               [&] { return CombineOp::create(b, d, slots, op.getWeights()); });
  adjoints.add(op.getWeights(),
               [&] { return RouteDotOp::create(b, op.getX(), d, slots); });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, CombineOp op,
                                   Adjoints &adjoints) {
  Value d = adjoints.get(b, op), rows = op.getRows(), slots = op.getSlots();
  adjoints.add(
      rows, [&] { return spreadToRows(b, d, slots, op.getWeights(), rows); });
  adjoints.add(op.getWeights(),
               [&] { return RouteDotOp::create(b, d, rows, slots); });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, RouteDotOp op,
                                   Adjoints &adjoints) {
  Value d = adjoints.get(b, op), rows = op.getRows(), slots = op.getSlots();
  adjoints.add(op.getX(), [&] { return CombineOp::create(b, rows, slots, d); });
  adjoints.add(rows,
               [&] { return spreadToRows(b, op.getX(), slots, d, rows); });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, ExpertMatmulOp op,
                                   Adjoints &adjoints) {
  Value d = adjoints.get(b, op), rows = op.getRows(), counts = op.getCounts();
  bool isOutIn = op.getLayout() == Layout::OutIn;
  adjoints.add(rows, [&] {
    return ExpertMatmulOp::create(b, d, op.getWeights(), counts, nullptr,
                                  flip(op.getLayout()));
  });
  adjoints.add(op.getWeights(), [&] {
    return OuterProductOp::create(b, b.getF32Type(), isOutIn ? d : rows,
                                  isOutIn ? rows : d, counts);
  });
  adjoints.add(op.getBias(), [&] {
    Value ones = buildOnes(b, d, 1, getElementTypeOrSelf(d));
    Value sums = OuterProductOp::create(b, b.getF32Type(), ones, d, counts);
    return tensor::CollapseShapeOp::create(
        b, sums, ArrayRef<ReassociationIndices>{{0}, {1, 2}});
  });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, OuterProductOp op,
                                   Adjoints &adjoints) {
  if (op.getSources())
    return op.emitOpError("has no rule of differentiation once it is fused");
  Value d = adjoints.get(b, op);
  auto multiply = [&](Value rows, Layout layout) -> Value {
    if (op.getCounts())
      return ExpertMatmulOp::create(b, rows, d, op.getCounts(), nullptr,
                                    layout);
    unsigned width = getWidthAxis(layout, 2);
    return b.reduce({b.size(rows, 0), b.size(d, width)},
                    arith::AtomicRMWKind::addf, b.getF32FloatAttr(0),
                    {{rows, {0, 2}}, {d, {1 + width, 2 - width}}},
                    [&](ValueRange in) {
                      Value element = b.toF32(in[0]);
                      return b.multiply(element, b.toF32(in[1]));
                    });
  };
  adjoints.add(op.getLhs(),
               [&] { return multiply(op.getRhs(), Layout::OutIn); });
  adjoints.add(op.getRhs(),
               [&] { return multiply(op.getLhs(), Layout::InOut); });
  adjoints.add(op.getOnto(), [&] { return d; });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, JoinOp op,
                                   Adjoints &adjoints) {
  Value d = adjoints.get(b, op);
  int64_t width = op.getFirst().getType().getDimSize(1);
  bool interleaved = op.getInterleaved();
  for (OpOperand &part : op->getOpOperands())
    adjoints.add(part.get(), [&] {
      int64_t first = part.getOperandNumber() * (interleaved ? 1 : width);
      auto pair = [&](int64_t rows, int64_t columns) {
        return getAsIndexOpFoldResult(b.getContext(), {rows, columns});
      };
      return tensor::ExtractSliceOp::create(b, d, pair(0, first),
                                            b.sizes(part.get()),
                                            pair(1, interleaved ? 2 : 1));
    });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, ZeroDeadRowsOp op,
                                   Adjoints &adjoints) {
  adjoints.add(op.getRows(), [&] {
    return ZeroDeadRowsOp::create(b, adjoints.get(b, op), op.getCounts());
  });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, AllToAllOp op,
                                   Adjoints &adjoints) {
  adjoints.add(op.getRows(), [&] {
    Value d = adjoints.get(b, op.getResultRows()), size;
    if (op.getCounts() && !op.getBack())
      size = b.createOrFold<tensor::DimOp>(op.getRows(), 0);
    return AllToAllOp::create(b, d, op.getCounts(), size, op.getRanks(),
                              op.getStride(), !op.getBack(), op.getTokens(),
                              op.getChoices())
        .getResultRows();
  });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, AllReduceOp op,
                                   Adjoints &adjoints) {
  adjoints.add(op.getInput(), [&] { return adjoints.get(b, op); });
  return success();
}

static LogicalResult differentiate(GenericBuilder &b, FanOutOp op,
                                   Adjoints &adjoints) {
  // A weight's gradient may be accumulated, which wants it unrounded.
  Type element = op.getType().hasStaticShape() ? b.getF32Type() : Type();
  adjoints.add(op.getInput(), [&] {
    return AllReduceOp::create(b, adjoints.get(b, op, element), op.getRanks());
  });
  return success();
}

void moe::attachMoERules(MLIRContext &context) {
  attachRule<AllReduceOp, differentiate>(context);
  attachRule<AllToAllOp, differentiate>(context);
  attachRule<FanOutOp, differentiate>(context);
  attachRule<CombineOp, differentiate>(context);
  attachRule<ExpertMatmulOp, differentiate>(context);
  attachRule<GatherOp, differentiate>(context);
  attachRule<JoinOp, differentiate>(context);
  attachRule<OuterProductOp, differentiate>(context);
  attachRule<RouteDotOp, differentiate>(context);
  attachRule<ZeroDeadRowsOp, differentiate>(context);
}
