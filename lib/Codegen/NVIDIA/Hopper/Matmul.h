// The persistent kernel of a matmul stage on Hopper.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_MATMUL_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_MATMUL_H

#include "../DeviceKernel.h"
#include "Plan.h"

namespace moe::nvidia::hopper {

/// `plan` fits the stage, and is not the general one.
Launch generateMatmul(Host &host, DeviceModule &device, const Stage &stage,
                      const Plan &plan);

/// The words of the host's scratch memory that must be zero at its launch.
int64_t countZeroedWords(const Stage &stage, const Plan &plan);

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_MATMUL_H
