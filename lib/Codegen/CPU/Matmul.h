// A matmul stage on a CPU.

#ifndef MOE_LIB_CODEGEN_CPU_MATMUL_H
#define MOE_LIB_CODEGEN_CPU_MATMUL_H

#include "MatmulSchedule.h"
#include "WeightReader.h"

namespace moe::cpu {

void runMatmul(Host &host, MatmulStageOp op, const MatmulPlan &plan,
               const PackedArguments &packing);

/// A block of up to `plan.shortRows` rows, times a whole strip.
struct ShortProduct {
  RowBlock block;
  DepthPass pass;
  /// The sums of a panel of the strip, as [row][panel sums].
  llvm::function_ref<Ptr(Val panel)> getSums;
};

/// Multiplies by plain weights where they lie.
void multiplyShortBlock(Kernel &kernel, MatmulStageOp op,
                        const MatmulPlan &plan, WeightReader &weights,
                        const ShortProduct &product);

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MATMUL_H
