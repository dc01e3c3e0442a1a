// An outer product on Hopper.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_OUTERPRODUCT_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_OUTERPRODUCT_H

#include "../DeviceKernel.h"
#include "../OuterPlan.h"

namespace moe::nvidia::hopper {

/// Enqueues the kernel that makes the sums of each part.
void runOuterProduct(Host &host, DeviceModule &device, const OuterPlan &plan);

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_OUTERPRODUCT_H
