// Result types and verifiers of the ops in which users write a layer.

#include "Shapes.h"

using namespace mlir;
using namespace moe;

LogicalResult GateOp::inferReturnTypes(MLIRContext *context,
                                       std::optional<Location> loc,
                                       Adaptor adaptor,
                                       SmallVectorImpl<Type> &types) {
  RankedTensorType logits = expectRank(loc, "logits", adaptor.getLogits(), 2);
  if (!logits)
    return failure();
  int64_t experts = logits.getDimSize(1);
  if (experts < 1 || experts > MoEDialect::maxExperts)
    return emitOptionalError(loc, "expects a static number of experts from 1 ",
                             "to ", MoEDialect::maxExperts,
                             ", but 'logits' is ", logits);
  if (failed(expectRange(loc, "top_k", adaptor.getTopKAttr(), experts)))
    return failure();
  RankedTensorType ids = getIndicesType(
      context, {logits.getDimSize(0), int64_t(adaptor.getTopK())});
  types.assign({ids, ids.clone(Float32Type::get(context))});
  return success();
}

static LogicalResult verifyGroups(GateOp op) {
  if (op.getGroups().has_value() != op.getKeep().has_value())
    return op.emitOpError("expects 'groups' and 'keep' together");
  if (!op.getGroups()) {
    if (op.getGroupScore() != GroupScore::Max)
      return op.emitOpError("has 'group_score' but no 'groups'");
    return success();
  }
  int64_t experts = op.getNumExperts(), groups = *op.getGroups();
  if (groups < 1 || experts % groups != 0)
    return op.emitOpError("cannot cut ")
           << experts << " experts into " << groups << " equal groups";
  if (failed(expectRange(op.getLoc(), "keep", op.getKeepAttr(), groups)))
    return failure();
  uint64_t size = experts / groups, candidates = *op.getKeep() * size;
  if (candidates < op.getTopK())
    return op.emitOpError("chooses ")
           << op.getTopK() << " experts, but the kept groups hold "
           << candidates;
  if (op.getGroupScore() == GroupScore::Top2 && size < 2)
    return op.emitOpError("rates a group by its best two experts, but each of "
                          "the ")
           << groups << " groups has one";
  return success();
}

static LogicalResult verifyWeighting(GateOp op) {
  Renormalize kind = op.getRenormalize();
  if (op.getEpsilon() && kind != Renormalize::Sum &&
      kind != Renormalize::ClampedSum)
    return op.emitOpError("has 'epsilon', but renormalizes by '")
           << stringifyEnum(kind) << "' and not by a sum";
  if (op.getP().has_value() != (kind == Renormalize::PNorm))
    return op.emitOpError("expects 'p' and 'renormalize p_norm' together");
  if (std::optional<APFloat> epsilon = op.getEpsilon();
      epsilon && (!epsilon->isFinite() || epsilon->convertToFloat() < 0))
    return op.emitOpError("expects a finite 'epsilon' of at least 0, but got ")
           << op.getEpsilonAttr();
  if (std::optional<APFloat> p = op.getP();
      p && (!p->isFinite() || p->convertToFloat() <= 0))
    return op.emitOpError("expects a finite, positive 'p', but got ")
           << op.getPAttr();
  if (op.getScale() && !op.getScale()->isFinite())
    return op.emitOpError("expects a finite 'scale', but got ")
           << op.getScaleAttr();
  return success();
}

LogicalResult GateOp::verify() {
  NamedSize experts{"logits", getLogits(), 1};
  for (auto [name, value] : {std::pair("selection_bias", getSelectionBias()),
                             std::pair("expert_scale", getExpertScale())})
    if (value &&
        failed(expectSame(*this, "experts", experts, {name, value, 0})))
      return failure();
  if (Value given = getGivenIds()) {
    if (getSelectionBias() || getGroups())
      return emitOpError("has 'given_ids', so 'selection_bias' and 'groups' "
                         "would have no effect");
    if (failed(expectSame(*this, "tokens", {"logits", getLogits(), 0},
                          {"given_ids", given, 0})) ||
        failed(expectSame(*this, "choices", {"top_k", getIds(), 1},
                          {"given_ids", given, 1})))
      return failure();
  }
  if (getCapacity() && (failed(expectRange(getLoc(), "capacity",
                                           getCapacityAttr(), INT32_MAX)) ||
                        failed(countRoutes(getLoc(), getIds().getType()))))
    return failure();
  return success(succeeded(verifyGroups(*this)) &&
                 succeeded(verifyWeighting(*this)));
}

void GateOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getIds(), "ids");
  setName(getWeights(), "weights");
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

LogicalResult AllToAllOp::inferReturnTypes(MLIRContext *,
                                           std::optional<Location> loc,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  RankedTensorType rows = expectRank(loc, "rows", adaptor.getRows(), 2);
  RankedTensorType counts = expectRank(loc, "counts", adaptor.getCounts(), 1);
  if (!rows || !counts ||
      failed(expectRange(loc, "ranks", adaptor.getRanksAttr(),
                         MoEDialect::maxExperts)))
    return failure();
  if (counts.isDynamicDim(0))
    return emitOptionalError(
        loc, "expects a static number of experts, but 'counts' is ", counts);
  int64_t experts = counts.getDimSize(0), ranks = adaptor.getRanks();
  if (experts % ranks != 0)
    return emitOptionalError(loc, "cannot spread ", experts,
                             " experts evenly over ", ranks, " ranks");
  types.assign({ranks == 1
                    ? rows
                    : rows.clone({ShapedType::kDynamic, rows.getDimSize(1)}),
                adaptor.getBack() ? counts : counts.clone(experts / ranks)});
  return success();
}
