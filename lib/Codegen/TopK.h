// Emits one row of `moe.top_k`, for any target.

#ifndef MOE_LIB_CODEGEN_TOPK_H
#define MOE_LIB_CODEGEN_TOPK_H

#include "Kernel.h"
#include "Team.h"

namespace moe {

void emitTopK(Kernel &kernel, TopKOp op, const Team &team, Val row);

} // namespace moe

#endif // MOE_LIB_CODEGEN_TOPK_H
