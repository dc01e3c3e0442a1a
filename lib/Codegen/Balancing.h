// The stages that share tokens out among experts, for any target.

#ifndef MOE_LIB_CODEGEN_BALANCING_H
#define MOE_LIB_CODEGEN_BALANCING_H

#include "Host.h"

namespace moe {

void runKeepBest(Host &host, Backend &backend, KeepBestOp op);

void runSinkhorn(Host &host, Backend &backend, SinkhornOp op);
Val getSinkhornScratchBytes(Host &host, SinkhornOp op);

} // namespace moe

#endif // MOE_LIB_CODEGEN_BALANCING_H
