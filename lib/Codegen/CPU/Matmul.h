// A matmul stage on a CPU.

#ifndef MOE_LIB_CODEGEN_CPU_MATMUL_H
#define MOE_LIB_CODEGEN_CPU_MATMUL_H

#include "MatmulSchedule.h"
#include "WeightReader.h"

namespace moe::cpu {

void runMatmul(Host &host, MatmulStageOp op, const MatmulPlan &plan,
               const PackedArguments &packing);

/// The address of the row that a term of the sum multiplies.
Ptr getTermRow(Kernel &kernel, MatmulStageOp op, int term, Val row);

/// Runs the epilogue on a strip's sums, and writes the results. `getSums` gives
/// those of a panel of the strip and a row of the block.
void finishStrip(Kernel &kernel, MatmulStageOp op, const MatmulPlan &plan,
                 const RowBlock &block, const Strip &strip,
                 llvm::function_ref<Ptr(Val panel, Val row)> getSums);

/// Zeroes each result from row `first` on.
void zeroDeadRows(Host &host, MatmulStageOp op, Val first);

/// A block of up to `plan.shortRows` rows, times a whole strip.
struct ShortProduct {
  RowBlock block;
  DepthPass pass;
  /// The sums of a panel of the strip, as [row][panel sums].
  llvm::function_ref<Ptr(Val panel)> getSums;
};

/// Multiplies by plain weights where they lie. A second term adds to the sums.
void multiplyShortBlock(Kernel &kernel, MatmulStageOp op,
                        const MatmulPlan &plan, WeightReader &weights,
                        const ShortProduct &product);

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MATMUL_H
