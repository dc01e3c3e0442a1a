// Result types and verifiers of the ops in which users write a layer.

#include "Shapes.h"

using namespace mlir;
using namespace moe;

LogicalResult MaskOp::verify() {
  return expectSame(*this, "tokens", {"x", getX(), 0}, {"mask", getMask(), 0});
}

LogicalResult RandomOp::inferReturnTypes(MLIRContext *context,
                                         std::optional<Location> loc,
                                         Adaptor adaptor,
                                         SmallVectorImpl<Type> &types) {
  RankedTensorType like = expectRank(loc, "like", adaptor.getLike(), 2);
  if (!like)
    return failure();
  types.assign({like.clone(Float32Type::get(context))});
  return success();
}

LogicalResult RandomOp::verify() {
  if (getFrom().has_value() != getTo().has_value())
    return emitOpError("expects 'from' and 'to' together");
  if (!getFrom())
    return success();
  if (getGumbel())
    return emitOpError("has 'from' and 'to', but Gumbel noise has no bounds");
  APFloat width = *getTo() - *getFrom();
  if (!width.isFinite() || width.isNegative())
    return emitOpError("expects a finite range, but it is from ")
           << getFromAttr() << " to " << getToAttr();
  return success();
}

LogicalResult DispatchOp::inferReturnTypes(MLIRContext *context,
                                           std::optional<Location> loc,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  RankedTensorType x = expectRank(loc, "x", adaptor.getX(), 2);
  RankedTensorType ids = expectRank(loc, "ids", adaptor.getIds(), 2);
  if (!x || !ids ||
      failed(expectRange(loc, "experts", adaptor.getExpertsAttr(),
                         MoEDialect::maxExperts)))
    return failure();
  FailureOr<int64_t> routes = countRoutes(loc, ids);
  if (failed(routes))
    return failure();
  types.assign({x.clone({*routes, x.getDimSize(1)}),
                getIndicesType(context, adaptor.getExperts()),
                getIndicesType(context, ids.getShape())});
  return success();
}

LogicalResult DispatchOp::verify() {
  if (failed(
          expectSame(*this, "tokens", {"x", getX(), 0}, {"ids", getIds(), 0})))
    return failure();
  return expectRouteWeights(*this, "ids", getIds(), getWeights());
}

void DispatchOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getRows(), "rows");
  setName(getCounts(), "counts");
  setName(getSlots(), "slots");
}

LogicalResult ExpertMatmulOp::inferReturnTypes(MLIRContext *,
                                               std::optional<Location> loc,
                                               Adaptor adaptor,
                                               SmallVectorImpl<Type> &types) {
  RankedTensorType rows = expectRank(loc, "rows", adaptor.getRows(), 2);
  RankedTensorType weights =
      expectRank(loc, "weights", adaptor.getWeights(), 3);
  if (!rows || !weights)
    return failure();
  // The parser infers types before it fills in default attributes.
  Layout layout =
      adaptor.getProperties().layout ? adaptor.getLayout() : Layout::OutIn;
  int64_t width = weights.getDimSize(getWidthAxis(layout, 3));
  types.assign({rows.clone({rows.getDimSize(0), width})});
  return success();
}

LogicalResult ExpertMatmulOp::verify() {
  NamedSize experts{"weights", getWeights(), 0};
  if (experts.size > MoEDialect::maxExperts)
    return emitOpError("expects at most ")
           << MoEDialect::maxExperts << " experts, but 'weights' has "
           << experts.size;
  if (failed(
          expectSame(*this, "experts", experts, {"counts", getCounts(), 0})) ||
      failed(
          expectSame(*this, "input features", {"rows", getRows(), 1},
                     {"weights", getWeights(), getDepthAxis(getLayout(), 3)})))
    return failure();
  if (!getBias())
    return success();
  if (failed(expectSame(*this, "experts", experts, {"bias", getBias(), 0})))
    return failure();
  return expectSame(*this, "output features",
                    {"weights", getWeights(), getWidthAxis(getLayout(), 3)},
                    {"bias", getBias(), 1});
}

LogicalResult CombineOp::inferReturnTypes(MLIRContext *,
                                          std::optional<Location> loc,
                                          Adaptor adaptor,
                                          SmallVectorImpl<Type> &types) {
  RankedTensorType rows = expectRank(loc, "rows", adaptor.getRows(), 2);
  RankedTensorType slots = expectRank(loc, "slots", adaptor.getSlots(), 2);
  if (!rows || !slots)
    return failure();
  types.assign({rows.clone({slots.getDimSize(0), rows.getDimSize(1)})});
  return success();
}

LogicalResult CombineOp::verify() {
  return expectRouteWeights(*this, "slots", getSlots(), getWeights());
}
