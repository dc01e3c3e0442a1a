// The one definition of `moe.gate`, in generics around `moe.top_k`.
//
// Scores are carried as logarithms, so that those that underflow keep their
// ratios.

#include "DecomposeGate.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <limits>

using namespace mlir;
using namespace moe;

static constexpr float infinity = std::numeric_limits<float>::infinity();
static constexpr float lowest = std::numeric_limits<float>::lowest();

GateExpander::GateExpander(GenericBuilder &b, GateOp op)
    : b(b), op(op), f32(b.getF32Type()), tokens(b.size(op.getLogits(), 0)),
      perExpert{tokens, b.getIndexAttr(op.getNumExperts())},
      perRoute{tokens, b.getIndexAttr(op.getTopK())},
      epsilon(op.getEpsilon() ? op.getEpsilon()->convertToFloat() : 0) {}

/// Scores grow with logits, and logits have no false ties from saturation.
static bool ranksByLogits(GateOp op) {
  return !op.getSelectionBias() && op.getGroupScore() == GroupScore::Max;
}

/// T, as an i32.
Value GateExpander::countTokens() {
  return b.toI32(getValueOrCreateConstantIndexOp(b, b.getLoc(), tokens));
}

/// x - shift, or 0 if not `live`.
Value GateExpander::difference(Value live, Value x, Value shift) {
  return b.select(live, b.subtract(x, shift), b.f32(0));
}

/// exp(power · (value - shift)), or 0 for a faulty shift.
Value GateExpander::exponential(Value value, Value shift, float power) {
  value = b.toF32(value);
  Value live = b.both(isUnmasked(value), isSound(shift));
  Value exponent = difference(live, value, shift);
  if (power != 1)
    exponent = b.multiply(exponent, b.f32(power));
  return b.select(live, exp(exponent), b.f32(0));
}

/// The log-score of a `live` logit, and otherwise something finite. Without
/// `partitions`, softmax's is off by a constant for each token.
Value GateExpander::logScore(Value live, Value logit, ValueRange statistics) {
  if (partitions) {
    Value shifted = difference(live, logit, statistics[0]);
    return b.subtract(shifted, log(orOne(statistics[1])));
  }
  Value zero = b.f32(0);
  Value z = b.select(live, logit, zero);
  if (op.getScore() == Score::Softmax)
    return z;

  Value negative = b.less(z, zero);
  Value minusAbs = b.select(negative, z, arith::NegFOp::create(b, z));
  Value tail = math::Log1pOp::create(b, exp(minusAbs));
  if (op.getScore() == Score::Sigmoid)
    return b.subtract(b.select(negative, z, zero), tail);

  // Below this, softplus(z) is exp(z) to f32's precision, and soon underflows.
  Value tiny = b.less(z, b.f32(-17));
  Value softplus = b.add(b.select(negative, zero, z), tail);
  Value logSoftplus = log(b.select(tiny, b.f32(1), softplus));
  return b.multiply(b.select(tiny, z, logSoftplus), b.f32(0.5));
}

/// The maximum along the last dimension, or NaN if there is one. Detached.
Value GateExpander::maxOf(GenericBuilder::Sizes sizes, Value values,
                          float least) {
  return detach(b.reduce(sizes, Combiner::maximumf, b.getF32FloatAttr(least),
                         {values},
                         [&](ValueRange in) { return b.toF32(in[0]); }));
}

/// [T]
Value GateExpander::sumExponentials(Value values, Value shifts, float power) {
  return b.reduce(
      tokens, Combiner::addf, b.getF32FloatAttr(0), {values, shifts},
      [&](ValueRange in) { return exponential(in[0], in[1], power); });
}

/// `tensor`, and then the `statistics` that `logScore` takes.
SmallVector<GenericInput> GateExpander::withStatistics(Value tensor) {
  SmallVector<GenericInput> inputs{tensor, peaks};
  if (partitions)
    inputs.push_back(partitions);
  return inputs;
}

/// [T, E]. A faulty token's keys all tie, so it gets the lowest ids.
Value GateExpander::rankingKeys() {
  SmallVector<GenericInput> inputs = withStatistics(logits);
  bool shifts = op.getSinkhorn() && !op.getEvaluation();
  if (shifts) {
    auto sinkhorn = SinkhornOp::create(b, ValueRange(detach(logits)));
    if (op.getMaxPasses())
      sinkhorn.setMaxPasses(*op.getMaxPasses());
    inputs.push_back({sinkhorn.getShifts(), {1}});
  }
  if (op.getSelectionBias())
    inputs.push_back({op.getSelectionBias(), {1}});
  return b.map(perExpert, f32, inputs, [&](ValueRange in) {
    Value key = b.toF32(in[0]), sound = isSound(in[1]);
    if (shifts)
      key = b.add(key, in.back());
    if (!ranksByLogits(op)) {
      Value live = b.both(sound, isUnmasked(key));
      key = exp(logScore(live, key, in.drop_front()));
      if (op.getSelectionBias())
        key = b.add(key, b.toF32(in.back()));
      key = b.select(b.both(live, isUnmasked(key)), key, b.f32(-infinity));
    }
    return b.select(sound, key, b.f32(0));
  });
}

/// [T, groups]
Value GateExpander::rateGroups(Value keys) {
  int64_t groups = *op.getGroups(), size = op.getNumExperts() / groups;
  auto type = cast<RankedTensorType>(keys.getType());
  SmallVector<OpFoldResult> perGroup{tokens, b.getIndexAttr(groups)};
  Value grouped = tensor::ExpandShapeOp::create(
      b, type.clone({type.getDimSize(0), groups, size}), keys,
      ArrayRef<ReassociationIndices>{{0}, {1, 2}},
      ArrayRef<OpFoldResult>{tokens, perGroup[1], b.getIndexAttr(size)});
  Value best = maxOf(perGroup, grouped, -infinity);
  if (op.getGroupScore() == GroupScore::Max)
    return best;

  // The best key may occur twice, so it is left out by its place.
  Value bestPlace =
      b.reduce(perGroup, Combiner::maxs, b.getI32IntegerAttr(-1),
               {grouped, best}, [&](ValueRange in) {
                 Value place = b.toI32(b.position(2));
                 return b.select(b.equal(in[0], in[1]), place, b.i32(-1));
               });
  Value second =
      b.reduce(perGroup, Combiner::maximumf, b.getF32FloatAttr(-infinity),
               {grouped, bestPlace}, [&](ValueRange in) {
                 Value isBest = b.equal(b.toI32(b.position(2)), in[1]);
                 return b.select(isBest, b.f32(-infinity), in[0]);
               });
  return b.map(perGroup, f32, {best, second}, [&](ValueRange in) {
    return b.select(isUnmasked(in[1]), b.add(in[0], in[1]), in[0]);
  });
}

/// `keys`, with -inf outside the best groups.
Value GateExpander::excludeGroups(Value keys) {
  int64_t groups = *op.getGroups();
  Value best = TopKOp::create(b, rateGroups(keys), *op.getKeep());
  Value kept = b.reduce(
      {tokens, b.getIndexAttr(groups)}, Combiner::ori, b.getI32IntegerAttr(0),
      {{best, {0, 2}}}, [&](ValueRange in) -> Value {
        Value isKept = b.equal(in[0], b.toI32(b.position(1)));
        return arith::ExtUIOp::create(b, b.getI32Type(), isKept);
      });
  return b.map(perExpert, f32, {keys}, [&](ValueRange in) {
    Value expert = b.toI32(b.position(1));
    Value group = b.divide(expert, b.i32(op.getNumExperts() / groups));
    Value flag = b.at(kept, {b.position(0), group});
    return b.select(b.equal(flag, b.i32(0)), b.f32(-infinity), in[0]);
  });
}

/// The largest of logits plus Gumbel noise is a draw from their softmax.
Value GateExpander::addNoise(Value keys) {
  Value first;
  if (op.getSample() == Sample::LaterChoices)
    first = TopKOp::create(b, keys, 1);
  SmallVector<GenericInput> inputs{keys, peaks};
  if (op.getSampleNoise())
    inputs.push_back(op.getSampleNoise());
  return b.map(perExpert, f32, inputs, [&](ValueRange in) {
    Value token = b.position(0), expert = b.toI32(b.position(1));
    Value noise =
        op.getSampleNoise()
            ? b.toF32(in[2])
            : emitGumbel(b, emitUniform(b, op.getSeed(), GateOp::SampleStream,
                                        token, expert));
    Value key = b.select(isSound(in[1]), b.add(in[0], noise), in[0]);
    if (!first)
      return key;
    Value isFirst = b.equal(expert, b.at(first, {token, b.index(0)}));
    return b.select(isFirst, b.f32(infinity), key);
  });
}

/// [T, k]: the ids, before any drop.
Value GateExpander::choose() {
  if (Value given = op.getGivenIds()) {
    Value ids = emitIdCheck(b, given, op.getNumExperts(), perRoute);
    return op.getMask()
               ? emitMask(b, ids, op.getMask(), b.getI32IntegerAttr(-1))
               : ids;
  }
  Value keys = rankingKeys();
  if (op.getGroups() != op.getKeep())
    keys = excludeGroups(keys);
  if (op.getSample() != Sample::None && !op.getEvaluation())
    keys = addNoise(keys);
  return TopKOp::create(b, keys, op.getTopK());
}

/// [T, k]: -inf for a route that has no score.
Value GateExpander::chosenLogScores(Value ids) {
  return b.map(perRoute, f32, withStatistics(ids), [&](ValueRange in) {
    Value logit = b.toF32(b.at(logits, {b.position(0), clamp(in[0])}));
    Value live = b.both(b.isPresent(in[0]), isSound(in[1]));
    live = b.both(live, isUnmasked(logit));
    Value score = logScore(live, logit, in.drop_front());
    return b.select(live, score, b.f32(-infinity));
  });
}

/// What renormalising divides by. It and `sum` are in units of exp(shift).
Value GateExpander::divisor(Value sum, Value shift) {
  if (op.getP())
    return exp(b.divide(log(orOne(sum)), b.constant(op.getPAttr())));
  if (epsilon == 0)
    return orOne(sum);
  Value floor = exp(b.subtract(b.f32(std::log(epsilon)), shift));
  if (op.getRenormalize() == Renormalize::Sum)
    return b.add(sum, floor);
  return b.select(b.less(sum, floor), floor, sum);
}

/// [T, k]
Value GateExpander::weigh(Value ids) {
  Value logScores = chosenLogScores(ids);
  SmallVector<GenericInput> inputs{ids, peaks, logScores};
  bool renormalizes = op.getRenormalize() != Renormalize::None;
  if (renormalizes) {
    // The shift is finite, and no term of the divisor exceeds it.
    Value shifts =
        maxOf(tokens, logScores, epsilon == 0 ? lowest : std::log(epsilon));
    float power = op.getP() ? op.getP()->convertToFloat() : 1;
    inputs.append({shifts, sumExponentials(logScores, shifts, power)});
  }
  return b.map(perRoute, f32, inputs, [&](ValueRange in) {
    Value id = in[0], peak = in[1], live = isUnmasked(in[2]);
    Value zero = b.f32(0);
    Value weight = exp(renormalizes ? difference(live, in[2], in[3])
                                    : b.select(live, in[2], zero));
    if (renormalizes)
      weight = b.divide(weight, divisor(in[4], in[3]));
    if (op.getScale())
      weight = b.multiply(weight, b.constant(op.getScaleAttr()));
    if (Value scales = op.getExpertScale())
      weight = b.multiply(weight, b.toF32(b.at(scales, clamp(id))));
    weight = b.select(live, weight, zero);
    weight = b.select(isSound(peak), weight, b.f32(NAN));
    return b.select(b.isPresent(id), weight, zero);
  });
}

SmallVector<Value> GateExpander::expand() {
  logits = op.getLogits();
  if (op.getMask())
    logits = emitMask(b, logits, op.getMask(), b.getF32FloatAttr(-infinity));
  peaks = maxOf(tokens, logits, lowest);
  bool partitionCancels = op.getRenormalize() != Renormalize::None &&
                          epsilon == 0 && ranksByLogits(op) &&
                          op.getDrop() != Drop::Probability;
  if (op.getScore() == Score::Softmax && !partitionCancels)
    partitions = sumExponentials(logits, peaks, 1);
  // Here it is part of the stage that already reads the logits.
  if (llvm::any_of(op.getExtras(), [&](Value extra) {
        return getElementTypeOrSelf(extra) == f32;
      }))
    lossPartitions =
        partitions ? partitions : sumExponentials(logits, peaks, 1);

  Value chosen = choose(), ids = chosen;
  if (op.getAfterDrop())
    ids = dropOverflow(chosen);
  Value weights = weigh(ids);
  if (op.hasCapacity() && !op.getAfterDrop()) {
    ids = dropOverflow(chosen);
    weights = b.map(perRoute, f32, {ids, weights}, [&](ValueRange in) {
      return b.select(b.isPresent(in[0]), in[1], b.f32(0));
    });
  }
  SmallVector<Value> results{ids, weights};
  for (Extra kind : op.getExtraKinds())
    results.push_back(expandExtra(kind, chosen));
  return results;
}

SmallVector<Value> moe::expandGate(GenericBuilder &b, GateOp op) {
  return GateExpander(b, op).expand();
}
