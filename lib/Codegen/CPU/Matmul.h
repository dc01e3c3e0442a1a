// A matmul stage on a CPU.

#ifndef MOE_LIB_CODEGEN_CPU_MATMUL_H
#define MOE_LIB_CODEGEN_CPU_MATMUL_H

#include "MatmulSchedule.h"
#include "WeightReader.h"

namespace moe::cpu {

void runMatmul(Host &host, MatmulStageOp op, const MatmulPlan &plan,
               const PackedArguments &packing);

/// The plain weights of a column of each of a panel's vectors, and of the same
/// columns of the next panel.
struct ColumnPair {
  std::array<Ptr, 2> now, next;
};

/// Multiplies the rows of a short block by a panel of [out, in] weights where
/// they lie. `sums` is [row][panel sums].
void multiplyShortBlock(Kernel &kernel, MatmulStageOp op,
                        const MatmulPlan &plan, const RowBlock &block,
                        llvm::function_ref<ColumnPair(Val lane)> getColumns,
                        Ptr sums);

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_MATMUL_H
