// Decides whether a target's tensors are close enough to the reference's.

#ifndef MOE_LIB_REFERENCE_COMPARE_H
#define MOE_LIB_REFERENCE_COMPARE_H

#include "moe/Reference/Reference.h"

namespace moe {

/// How far two right computations of `value` may differ, as a fraction of its
/// largest magnitude. It follows the narrowest type to which the value or
/// anything before it is rounded, and in f32 the longest sum.
double getTolerance(mlir::Value value);

/// Integers must be equal, and so must NaNs and infinities. The tensors have
/// one data type. The summary is one line, without its end.
Verdict compareResult(const DLTensor &actual, const DLTensor &expected,
                      double tolerance);

/// Compares ids [T, k] of the same shape, which lie in [-1, N). They may differ
/// where their f32 `keys` [T, N] are within the tolerance.
Verdict compareSelection(const DLTensor &actual, const DLTensor &expected,
                         const DLTensor &keys, double tolerance);

/// The elements of an i32 tensor.
llvm::ArrayRef<int32_t> getIds(const DLTensor &tensor);

} // namespace moe

#endif // MOE_LIB_REFERENCE_COMPARE_H
