// An outer product on a GPU.

#ifndef MOE_LIB_CODEGEN_NVIDIA_OUTERPRODUCT_H
#define MOE_LIB_CODEGEN_NVIDIA_OUTERPRODUCT_H

#include "DeviceKernel.h"
#include "moe/Codegen/Target.h"

namespace moe::nvidia {

Val getOuterProductScratchBytes(Host &host, OuterProductOp op,
                                const Target &target);
void runOuterProduct(Host &host, DeviceModule &device, OuterProductOp op,
                     const Target &target);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_OUTERPRODUCT_H
