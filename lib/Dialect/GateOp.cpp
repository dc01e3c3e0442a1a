// The gate's result types and verifier.

#include "Shapes.h"

#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace moe;

void GateOp::build(OpBuilder &builder, OperationState &state, Value logits,
                   int64_t topK) {
  auto &properties = state.getOrAddProperties<Properties>();
  properties.operandSegmentSizes = {1};
  properties.top_k = builder.getI64IntegerAttr(topK);
  populateDefaultProperties(state.name, properties);
  RankedTensorType ids = getIndicesType(
      builder.getContext(),
      {cast<RankedTensorType>(logits.getType()).getDimSize(0), topK});
  state.addOperands(logits);
  state.addTypes({ids, ids.clone(builder.getF32Type())});
}

/// Leaves out what the verifier will refuse.
static SmallVector<Extra> decodeExtras(ArrayAttr returns) {
  SmallVector<Extra> kinds;
  for (Attribute element : returns ? returns.getValue() : ArrayRef<Attribute>())
    if (auto kind = dyn_cast<ExtraAttr>(element))
      kinds.push_back(kind.getValue());
  return kinds;
}

SmallVector<Extra> GateOp::getExtraKinds() {
  return decodeExtras(getReturnsAttr());
}

LogicalResult GateOp::inferReturnTypes(MLIRContext *context,
                                       std::optional<Location> loc,
                                       Adaptor adaptor,
                                       SmallVectorImpl<Type> &types) {
  RankedTensorType logits = expectLogits(loc, adaptor.getLogits());
  if (!logits)
    return failure();
  int64_t experts = logits.getDimSize(1);
  if (failed(expectRange(loc, "top_k", adaptor.getTopKAttr(), experts)))
    return failure();
  RankedTensorType ids = getIndicesType(
      context, {logits.getDimSize(0), int64_t(adaptor.getTopK())});
  Type f32 = Float32Type::get(context);
  types.assign({ids, ids.clone(f32)});
  for (Extra kind : decodeExtras(adaptor.getReturnsAttr()))
    types.push_back(kind == Extra::ChosenIds ? ids
                    : kind == Extra::Counts  ? getIndicesType(context, experts)
                                             : RankedTensorType::get({}, f32));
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

/// Refuses an option that is `present` without the one that gives it a meaning.
static LogicalResult expectWith(GateOp op, bool present, StringRef option,
                                bool supported, StringRef support) {
  if (!present || supported)
    return success();
  return op.emitOpError("has '") << option << "' but no " << support;
}

static LogicalResult verifySelection(GateOp op) {
  bool samples = op.getSample() != Sample::None;
  if (op.getGivenIds() && (op.getSelectionBias() || op.getGroups()))
    return op.emitOpError("has 'given_ids', so 'selection_bias' and 'groups' "
                          "would have no effect");
  if ((samples || op.getSinkhorn()) &&
      (op.getSelectionBias() || op.getGroupScore() == GroupScore::Top2))
    return op.emitOpError("cannot have '")
           << (samples ? "sample" : "sinkhorn")
           << "', which shifts logits, with '"
           << (op.getSelectionBias() ? "selection_bias" : "group_score top2")
           << "', which adds scores";
  if (op.getSample() == Sample::LaterChoices && op.getTopK() == 1)
    return op.emitOpError("samples 'later_choices', but 'top_k' is 1");
  if (!op.getMaxPasses())
    return success();
  return success(
      succeeded(
          expectWith(op, true, "max_passes", op.getSinkhorn(), "'sinkhorn'")) &&
      succeeded(expectRange(op.getLoc(), "max_passes", op.getMaxPassesAttr(),
                            SinkhornOp::passLimit)));
}

static LogicalResult verifyNoise(GateOp op) {
  bool samples = op.getSample() != Sample::None;
  bool dropsAtRandom = op.getDrop() == Drop::Random;
  bool drawsSamples = samples && !op.getSampleNoise();
  bool drawsKeys = dropsAtRandom && !op.getDropKeys();
  bool canDraw = op.getSeed() || op.getEvaluation();
  return failure(
      failed(expectWith(op, bool(op.getSampleNoise()), "sample_noise", samples,
                        "'sample'")) ||
      failed(expectWith(op, bool(op.getDropKeys()), "drop_keys", dropsAtRandom,
                        "'drop random'")) ||
      failed(expectWith(op, drawsSamples, "sample", canDraw,
                        "'seed' or 'sample_noise'")) ||
      failed(expectWith(op, drawsKeys, "drop random", canDraw,
                        "'seed' or 'drop_keys'")) ||
      failed(expectWith(op, bool(op.getSeed()), "seed",
                        drawsSamples || drawsKeys, "noise to draw from it")));
}

static LogicalResult verifyCapacity(GateOp op) {
  if (op.getCapacity() && op.getCapacityFactor())
    return op.emitOpError("has both 'capacity' and 'capacity_factor'");
  if (op.getCapacity() && failed(expectRange(op.getLoc(), "capacity",
                                             op.getCapacityAttr(), INT32_MAX)))
    return failure();
  for (auto [name, factor] :
       {std::pair("capacity_factor", op.getCapacityFactorAttr()),
        std::pair("eval_capacity_factor", op.getEvalCapacityFactorAttr())})
    if (factor &&
        (!factor.getValue().isFinite() || factor.getValueAsDouble() <= 0))
      return op.emitOpError("expects a finite, positive '")
             << name << "', but got " << factor;
  if (op.getMinCapacity() > uint64_t(INT32_MAX))
    return op.emitOpError("expects 'min_capacity' from 0 to ")
           << INT32_MAX << ", but got " << op.getMinCapacityAttr().getInt();
  bool hasFactor = op.getCapacityFactor().has_value();
  StringRef anyCapacity = "'capacity' or 'capacity_factor'";
  return failure(
      failed(expectWith(op, op.getEvalCapacityFactor().has_value(),
                        "eval_capacity_factor", hasFactor,
                        "'capacity_factor'")) ||
      failed(expectWith(op, op.getMinCapacity().has_value(), "min_capacity",
                        hasFactor, "'capacity_factor'")) ||
      failed(expectWith(op, op.getDrop() != Drop::ChoiceThenPosition, "drop",
                        op.hasCapacity(), anyCapacity)) ||
      failed(expectWith(op, op.getAfterDrop(), "after_drop", op.hasCapacity(),
                        anyCapacity)) ||
      failed(expectWith(op, op.getAfterDrop(), "after_drop",
                        op.getRenormalize() != Renormalize::None,
                        "'renormalize'")));
}

static LogicalResult verifySizes(GateOp op) {
  auto agree = [&](StringRef what, NamedSize expected, StringRef name,
                   Value operand, unsigned axis) {
    return !operand ||
           succeeded(expectSame(op, what, expected, {name, operand, axis}));
  };
  NamedSize tokens{"logits", op.getLogits(), 0};
  NamedSize experts{"logits", op.getLogits(), 1};
  NamedSize choices{"top_k", op.getIds(), 1};
  bool sortsRoutes = op.hasCapacity() || !op.getExtras().empty();
  return success(
      agree("experts", experts, "selection_bias", op.getSelectionBias(), 0) &&
      agree("experts", experts, "expert_scale", op.getExpertScale(), 0) &&
      agree("tokens", tokens, "given_ids", op.getGivenIds(), 0) &&
      agree("choices", choices, "given_ids", op.getGivenIds(), 1) &&
      agree("tokens", tokens, "mask", op.getMask(), 0) &&
      agree("tokens", tokens, "sample_noise", op.getSampleNoise(), 0) &&
      agree("experts", experts, "sample_noise", op.getSampleNoise(), 1) &&
      agree("tokens", tokens, "drop_keys", op.getDropKeys(), 0) &&
      agree("experts", experts, "drop_keys", op.getDropKeys(), 1) &&
      (!sortsRoutes ||
       succeeded(countRoutes(op.getLoc(), op.getIds().getType()))));
}

LogicalResult GateOp::verify() {
  for (auto check : {verifySizes, verifyGroups, verifySelection,
                     verifyWeighting, verifyCapacity, verifyNoise})
    if (failed(check(*this)))
      return failure();
  return success();
}

void GateOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getIds(), "ids");
  setName(getWeights(), "weights");
  for (auto [result, kind] : llvm::zip(getExtras(), getExtraKinds()))
    setName(result, stringifyEnum(kind));
}
