// Result types and verifiers of the primitives.

#include "Shapes.h"

using namespace mlir;
using namespace moe;

LogicalResult TopKOp::inferReturnTypes(MLIRContext *context,
                                       std::optional<Location> loc,
                                       Adaptor adaptor,
                                       SmallVectorImpl<Type> &types) {
  RankedTensorType keys = expectRank(loc, "keys", adaptor.getKeys(), 2);
  if (!keys)
    return failure();
  if (keys.isDynamicDim(1))
    return emitOptionalError(loc, "expects a static width, but 'keys' is ",
                             keys);
  if (failed(expectRange(loc, "k", adaptor.getKAttr(), keys.getDimSize(1))))
    return failure();
  types.assign(
      {getIndicesType(context, {keys.getDimSize(0), int64_t(adaptor.getK())})});
  return success();
}

LogicalResult SinkhornOp::inferReturnTypes(MLIRContext *context,
                                           std::optional<Location> loc,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  RankedTensorType logits = expectLogits(loc, adaptor.getLogits());
  if (!logits)
    return failure();
  types.assign({logits.clone(logits.getDimSize(1), Float32Type::get(context)),
                getIndicesType(context, {})});
  return success();
}

LogicalResult SinkhornOp::verify() {
  if (!getTolerance().isFinite() || getTolerance().isNegative())
    return emitOpError("expects a finite 'tolerance' of at least 0, but got ")
           << getToleranceAttr();
  return expectRange(getLoc(), "max_passes", getMaxPassesAttr(), passLimit);
}

void SinkhornOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getShifts(), "shifts");
  setName(getPasses(), "passes");
}

LogicalResult KeepBestOp::inferReturnTypes(MLIRContext *context,
                                           std::optional<Location> loc,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  RankedTensorType keys = expectRank(loc, "keys", adaptor.getKeys(), 1);
  if (!keys)
    return failure();
  types.assign({getIndicesType(context, keys.getShape())});
  return success();
}

LogicalResult RouteOp::inferReturnTypes(MLIRContext *context,
                                        std::optional<Location> loc,
                                        Adaptor adaptor,
                                        SmallVectorImpl<Type> &types) {
  RankedTensorType ids = expectRank(loc, "ids", adaptor.getIds(), 2);
  if (!ids || failed(expectRange(loc, "experts", adaptor.getExpertsAttr(),
                                 MoEDialect::maxExperts)))
    return failure();
  FailureOr<int64_t> routes = countRoutes(loc, ids);
  if (failed(routes))
    return failure();
  types.assign({getIndicesType(context, adaptor.getExperts()),
                getIndicesType(context, ids.getShape()),
                getIndicesType(context, *routes)});
  return success();
}

void RouteOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getCounts(), "counts");
  setName(getSlots(), "slots");
  setName(getSources(), "sources");
}

LogicalResult GatherOp::inferReturnTypes(MLIRContext *,
                                         std::optional<Location> loc,
                                         Adaptor adaptor,
                                         SmallVectorImpl<Type> &types) {
  RankedTensorType x = expectRank(loc, "x", adaptor.getX(), 2);
  RankedTensorType sources =
      expectRank(loc, "sources", adaptor.getSources(), 1);
  if (!x || !sources)
    return failure();
  types.assign({x.clone({sources.getDimSize(0), x.getDimSize(1)})});
  return success();
}

LogicalResult GatherOp::verify() {
  if (failed(expectRange(getLoc(), "k", getKAttr(), INT32_MAX)))
    return failure();
  if (!getWeights())
    return success();
  if (uint64_t choices = getWeights().getType().getDimSize(1);
      choices != getK())
    return emitOpError("expects one weight for each of ")
           << getK() << " choices, but 'weights' has " << choices;
  return expectSame(*this, "tokens", {"x", getX(), 0},
                    {"weights", getWeights(), 0});
}
