// An outer product on a CPU.

#ifndef MOE_LIB_CODEGEN_CPU_OUTERPRODUCT_H
#define MOE_LIB_CODEGEN_CPU_OUTERPRODUCT_H

#include "../Host.h"
#include "moe/Codegen/Target.h"

namespace moe::cpu {

Val getOuterProductScratchBytes(Host &host, OuterProductOp op, const Isa &isa);
void runOuterProduct(Host &host, OuterProductOp op, const Isa &isa);

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_OUTERPRODUCT_H
