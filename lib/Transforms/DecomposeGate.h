// The builder of a gate's generics, whose parts are in DecomposeGate*.cpp.
//
// What a select discards is computed from a harmless input, since a NaN there
// would still reach a gradient. What only stabilises or selects is detached.

#ifndef MOE_LIB_TRANSFORMS_DECOMPOSEGATE_H
#define MOE_LIB_TRANSFORMS_DECOMPOSEGATE_H

#include "Decompose.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

namespace moe {

class GateExpander {
public:
  using Value = mlir::Value;

  GateExpander(GenericBuilder &b, GateOp op);
  llvm::SmallVector<Value> expand();

private:
  using Combiner = mlir::arith::AtomicRMWKind;

  // Elements.
  Value exp(Value x) { return mlir::math::ExpOp::create(b, x); }
  Value log(Value x) { return mlir::math::LogOp::create(b, x); }
  Value isUnmasked(Value x) { return b.less(b.f32(-INFINITY), x); }
  Value isSound(Value peak) { return b.less(peak, b.f32(INFINITY)); }
  Value orOne(Value sum) {
    return b.select(b.less(b.f32(0), sum), sum, b.f32(1));
  }
  Value clamp(Value id) {
    return mlir::arith::MaxSIOp::create(b, id, b.i32(0));
  }
  Value countTokens();
  Value difference(Value live, Value x, Value shift);
  Value exponential(Value value, Value shift, float power = 1);
  Value logScore(Value live, Value logit, mlir::ValueRange statistics);
  Value divisor(Value sum, Value shift);

  // Choosing and weighing.
  Value detach(Value tensor) { return DetachOp::create(b, tensor); }
  Value maxOf(GenericBuilder::Sizes sizes, Value values, float least);
  Value sumExponentials(Value values, Value shifts, float power);
  llvm::SmallVector<GenericInput> withStatistics(Value tensor);
  Value rankingKeys();
  Value rateGroups(Value keys);
  Value excludeGroups(Value keys);
  Value addNoise(Value keys);
  Value choose();
  Value chosenLogScores(Value ids);
  Value weigh(Value ids);

  // Dropping.
  Value capacity();
  Value priorities(Value ids);
  Value keepEarliest(Value ids, bool byChoice);
  Value keepBest(Value ids);
  Value dropOverflow(Value ids);

  // Counts and losses.
  Value countRoutes(Value ids);
  Value averageOverTokens(GenericBuilder::Inputs inputs,
                          GenericBuilder::Body term);
  Value perUsedToken(Value total, float factor);
  Value balanceLoss(Value ids);
  Value zLoss();
  Value expandExtra(Extra kind, Value ids);

  GenericBuilder &b;
  GateOp op;
  mlir::Type f32;
  mlir::OpFoldResult tokens;
  llvm::SmallVector<mlir::OpFoldResult> perExpert, perRoute;
  float epsilon;
  /// [T, E]: -inf for a masked token.
  Value logits;
  /// [T]: the largest logit, which is NaN or +inf for a faulty token.
  Value peaks;
  /// [T]: softmax's divisor, or null where no score depends on it.
  Value partitions;
  /// The same for the losses, which take a softmax whatever the score.
  Value lossPartitions;
  /// The number of tokens that are not masked, once a loss has counted them.
  Value usedTokens;
};

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_DECOMPOSEGATE_H
