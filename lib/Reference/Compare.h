// Decides whether a target's tensors are close enough to the reference's.

#ifndef MOE_LIB_REFERENCE_COMPARE_H
#define MOE_LIB_REFERENCE_COMPARE_H

#include "moe/Reference/Reference.h"

namespace moe {

/// How far two right computations of `value` may differ, as a fraction of its
/// largest magnitude. It follows the narrowest type to which the value or
/// anything before it is rounded, and in f32 the longest sum. A sum over a
/// dynamic size has `tokens` terms.
double getTolerance(mlir::Value value, int64_t tokens);

/// Integers must be equal, and so must NaNs and infinities. The tensors have
/// one data type. The summary is one line, without its end.
Verdict compareResult(const DLTensor &actual, const DLTensor &expected,
                      double tolerance);

/// Compares ids [T, k] of the same shape, which lie in [-1, N). They may differ
/// where their f32 `keys` [T, N] are within the tolerance.
Verdict compareSelection(const DLTensor &actual, const DLTensor &expected,
                         const DLTensor &keys, double tolerance);

/// Compares the marks [R] of `moe.keep_best`. They may differ among those
/// `keys` of one group that are within the tolerance.
Verdict compareKept(const DLTensor &actual, const DLTensor &expected,
                    const DLTensor &keys, const DLTensor &counts,
                    double tolerance);

/// The reference's `moe.sinkhorn` after some passes.
struct SinkhornState {
  int32_t passes;
  DLTensor shifts;
};

/// A target may stop at another pass if those between change v by about `stop`.
Verdict comparePasses(const SinkhornState &actual,
                      const SinkhornState &expected, double stop,
                      double tolerance);

/// The elements of an i32 tensor.
llvm::ArrayRef<int32_t> getIds(const DLTensor &tensor);

} // namespace moe

#endif // MOE_LIB_REFERENCE_COMPARE_H
