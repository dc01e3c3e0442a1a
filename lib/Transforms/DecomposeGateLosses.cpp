// A gate's further results: its counts and losses.

#include "DecomposeGate.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace moe;

/// [E]. Without drops, this is the very sort that a dispatch makes.
Value GateExpander::countRoutes(Value ids) {
  return RouteOp::create(b, ids, op.getNumExperts()).getCounts();
}

/// `total` · `factor` / n, for n tokens that are not masked.
Value GateExpander::perUsedToken(Value total, float factor) {
  if (op.getMask() && !usedTokens)
    usedTokens = b.reduce({}, Combiner::addi, b.getI32IntegerAttr(0),
                          {op.getMask()}, [&](ValueRange in) -> Value {
                            return arith::ExtUIOp::create(b, b.getI32Type(),
                                                          b.isNonzero(in[0]));
                          });
  SmallVector<GenericInput> inputs{total};
  if (usedTokens)
    inputs.push_back(usedTokens);
  return b.map({}, f32, inputs, [&](ValueRange in) {
    Value count = usedTokens ? in[1] : countTokens();
    Value divisor = orOne(arith::SIToFPOp::create(b, f32, count));
    return b.multiply(in[0], b.divide(b.f32(factor), divisor));
  });
}

/// The mean of `term`, which is 0 for a masked token. `inputs` start with
/// `peaks`.
Value GateExpander::averageOverTokens(GenericBuilder::Inputs inputs,
                                      GenericBuilder::Body term) {
  Value total = b.reduce(
      {}, Combiner::addf, b.getF32FloatAttr(0), inputs, [&](ValueRange in) {
        return b.select(isSound(in[0]), term(in), b.f32(NAN));
      });
  return perUsedToken(total, 1);
}

/// Sums over experts first, so that only one number per token is reduced.
Value GateExpander::balanceLoss(Value ids) {
  int64_t choices = cast<ShapedType>(ids.getType()).getDimSize(1);
  auto toFloat = [&](Value count) {
    return isa<FloatType>(count.getType())
               ? count
               : arith::SIToFPOp::create(b, f32, count);
  };
  Value counts = countRoutes(ids);
  // A backward pass saves this copy, where it would repeat a sort that the
  // experts do not need.
  if (op.hasCapacity() || choices != int64_t(op.getTopK()))
    counts = b.map(perExpert[1], f32, {counts},
                   [&](ValueRange in) { return toFloat(in[0]); });
  Value loads =
      b.reduce(tokens, Combiner::addf, b.getF32FloatAttr(0),
               {logits, peaks, {counts, {1}}}, [&](ValueRange in) {
                 return b.multiply(exponential(in[0], in[1]), toFloat(in[2]));
               });
  Value meanLoad =
      averageOverTokens({peaks, loads, lossPartitions}, [&](ValueRange in) {
        return b.divide(in[1], orOne(in[2]));
      });
  return perUsedToken(meanLoad, float(op.getNumExperts()) / float(choices));
}

Value GateExpander::zLoss() {
  return averageOverTokens({peaks, lossPartitions}, [&](ValueRange in) {
    Value live = b.less(b.f32(0), in[1]);
    Value logSum = b.add(b.select(live, in[0], b.f32(0)), log(orOne(in[1])));
    return b.multiply(logSum, logSum);
  });
}

/// `ids` are those before any drop.
Value GateExpander::expandExtra(Extra kind, Value ids) {
  OpFoldResult zero = b.getIndexAttr(0), one = b.getIndexAttr(1);
  switch (kind) {
  case Extra::ChosenIds:
    return ids;
  case Extra::Counts:
    return countRoutes(ids);
  case Extra::FirstChoiceLoss:
    // No slice is valid in a tensor that is known to be empty.
    if (op.getTopK() > 1 && !isZeroInteger(tokens))
      ids = tensor::ExtractSliceOp::create(b, ids, {zero, zero}, {tokens, one},
                                           {one, one});
    return balanceLoss(ids);
  case Extra::AllChoicesLoss:
    return balanceLoss(ids);
  case Extra::ZLoss:
    return zLoss();
  }
  llvm_unreachable("the verifier knows no other kind");
}
